"""Reads ONNX files, and runs their graphs as a layer. It needs no `onnx` package."""
