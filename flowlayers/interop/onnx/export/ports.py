"""The inputs and outputs that a file declares. Those of a net that was read from ONNX keep their types."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from flowlayers.interop.inference_graph import InferenceGraph
from flowlayers.net.topology import input_types
from flowlayers.onnx_import.layer import onnx_layer
from flowlayers.tensor.shapes import Shape


class InputPort(NamedTuple):
    """`shape` is that at which the net was declared. A scalar is () here, though the net takes it as one record."""

    shape: Shape
    dtype: np.dtype
    has_records: bool


def input_ports(inference: InferenceGraph) -> dict[str, InputPort]:
    types, layer = input_types(inference.net), onnx_layer(inference.net)
    ports = {name: InputPort(inference.shapes[name], types[name], True) for name in inference.inputs}
    for name, read in layer.graph.inputs.items() if layer else ():
        if name in ports:
            # Where a file fixes the first axis of one of several inputs, that need not be the batch.
            has_records = bool(read.sizes) and (isinstance(read.sizes[0], str) or len(ports) == 1)
            ports[name] = InputPort(ports[name].shape if read.sizes else (), read.dtype, has_records)
    return ports


def output_types(inference: InferenceGraph) -> dict[str, np.dtype]:
    """The types of the values that come straight from an ONNX graph."""
    if (layer := onnx_layer(inference.net)) is None:
        return {}
    results = layer.results([inference.shapes[name] for name in layer.graph.inputs])
    return {name: dtype for name, (_, dtype) in zip(layer.output_names, results, strict=True)}
