"""The steps from a layer to ONNX's nodes: record it, free its batch size, and translate its operations."""
