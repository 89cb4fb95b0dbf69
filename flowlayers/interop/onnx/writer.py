"""Writes a model as an ONNX file, by translating the graph that each layer records in the test phase."""

from __future__ import annotations

import functools
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowlayers.errors import ModelFileError
from flowlayers.files import write_bytes
from flowlayers.interop.inference_graph import InferenceGraph, NotExportable, masked_parameters
from flowlayers.interop.onnx.export.builder import Builder
from flowlayers.interop.onnx.export.formulas import BATCH, Size, value_at
from flowlayers.interop.onnx.export.free_batch import FixedBatch, free_batch, recordings
from flowlayers.interop.onnx.export.operations import write_graph
from flowlayers.interop.onnx.export.ports import input_ports, output_types
from flowlayers.interop.onnx.export.recording import record_layer
from flowlayers.interop.onnx.raw_pixels import Normalisation, built_in
from flowlayers.model.model import Model
from flowlayers.model.task import TASK_KEY, kind_of
from flowlayers.net.node import LayerNode
from flowlayers.tensor.effects import Output
from flowlayers.tensor.graph import Graph
from flowlayers.tensor.shapes import FLOAT, INT, MOST_VALUES

BATCH_AXIS = "batch"
_LARGEST_FILE = 2**31 - 2**20
_BATCHES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 31, 32, 64, 100, 257, 1024, 4099)
"""The batch sizes at which each layer is recorded, beside some multiples of the declared one and a very large one."""
_LARGEST_BATCH = 1_000_000
_FEWEST_BATCHES = 4
"""A net that takes fewer of the sizes that are tried is exported for its declared size alone."""

_log = logging.getLogger("flowlayers")


class _Value(NamedTuple):
    """One of the net's values or parameters, with its name in the ONNX graph."""

    name: str
    shape: tuple[Size, ...]
    dtype: np.dtype


def write_onnx(model: Model, path: Path, uint8: bool = False) -> None:
    """Writes the file. Inputs and outputs keep their names. The preprocessing and classes are JSON metadata.

    With `uint8`, the file normalises its images itself, and its preprocessing has only the resizing and the crop.
    """
    normalisations, preprocessing = built_in(model) if uint8 else ({}, model.preprocessing)
    inference, parameters = InferenceGraph(model.net), masked_parameters(model)
    # Going through the net at its own batch size first finds every layer that cannot be exported at any.
    export, note = _Export(inference, parameters, normalisations), ""
    inference.translate("ONNX", export.add_layer)
    if lengths := [port.shape[0] for port in input_ports(inference).values() if port.has_records]:
        try:
            export = _for_any_batch(inference, parameters, normalisations, lengths[0])
        except FixedBatch as error:
            note = f"the batch size is fixed at {lengths[0]}, since {error}"
    exported = export.model_proto(path)
    exported.doc_string = note
    notes = {"preprocessing": preprocessing, "classes": model.classes}
    metadata = {key: json.dumps(each) for key, each in notes.items() if each is not None}
    kind, scores = kind_of(model.net) or ("classification", "")
    if kind != "classification" and inference.outputs[0] == scores:
        metadata[TASK_KEY] = kind
    export.add.onnx.helper.set_model_props(exported, metadata)
    write_bytes(path, exported.SerializeToString())
    if note:
        _log.warning(f"{path}: {note}. That is the size at which the net's inputs were declared")


def _for_any_batch(
    inference: InferenceGraph,
    parameters: Mapping[str, np.ndarray],
    normalisations: Mapping[str, Normalisation],
    declared: int,
) -> _Export:
    largest_value = max(map(math.prod, inference.shapes.values()))
    top = declared * max(min(MOST_VALUES // largest_value, _LARGEST_BATCH // declared), 5)
    batches = {*_BATCHES, *(declared * times for times in (1, 2, 3, 4, 5, 8, 15)), top}
    export = _Export(inference, parameters, normalisations, sorted(batch for batch in batches if batch <= top))
    for node in inference.nodes:
        try:
            export.add_layer(node)
        except FixedBatch as error:
            raise FixedBatch(f"{node.name} ({type(node.layer).__name__}) {error}") from None
    export.refuse_other_batches()
    return export


class _Export:
    """The ONNX graph of a net: for any batch size if there are `batches` to record it at, or else for its own."""

    def __init__(
        self,
        inference: InferenceGraph,
        parameters: Mapping[str, np.ndarray],
        normalisations: Mapping[str, Normalisation],
        batches: Sequence[int] = (),
    ) -> None:
        self._inference, self._parameters, self._batches = inference, parameters, batches
        self._ports = input_ports(inference)
        self._ports |= {name: self._ports[name]._replace(dtype=np.dtype(np.uint8)) for name in normalisations}
        self._batched = [name for name, port in self._ports.items() if port.has_records and batches]
        self._refused: set[int] = set()
        self.add = add = Builder(next(iter(self._batched), ""), taken={*inference.shapes, *parameters})
        self._values = {name: _Value(name, values.shape, FLOAT) for name, values in parameters.items()}
        for name, (shape, dtype, _) in self._ports.items():
            add.scope, held = name, FLOAT if dtype == FLOAT or name in normalisations else INT
            x = name if dtype == held else add.cast(name, held)
            if name in normalisations:
                x = add("Mul", add("Sub", x, normalisations[name][0]), normalisations[name][1])
            sizes: tuple[Size, ...] = (BATCH, *shape[1:]) if name in self._batched else shape
            self._values[name] = _Value(x, sizes, held) if shape else _Value(add.reshape(x, [1]), (1,), held)

    def add_layer(self, node: LayerNode) -> None:
        self.add.scope = node.name
        try:
            graph = free_batch(self._recordings(node), self._parameters)
            sources = (*node.inputs, *node.parameters.values())
            names = write_graph(self.add, graph, {name: self._values[name].name for name in sources})
        except NotExportable:
            # The layers after this one are still looked at, so that the error names all.
            self._values.update({name: _Value(name, self._inference.shapes[name], FLOAT) for name in node.outputs})
            raise
        for each in graph.nodes:
            if isinstance(each.op, Output):
                self._values[each.op.name] = _Value(names[each.op.name], each.inputs[0].shape, each.inputs[0].dtype)

    def _recordings(self, node: LayerNode) -> dict[int, Graph]:
        if not self._batches:
            return {1: self._recorded(node, 1)}  # No shape depends on the number.
        # A layer that refuses the largest size may just find an array too large, which says nothing of later layers.
        batches = [batch for batch in self._batches if batch not in self._refused or batch == self._batches[-1]]
        graphs, refused = recordings(functools.partial(self._recorded, node), batches)
        self._refused |= refused
        if len(graphs) < _FEWEST_BATCHES:
            raise FixedBatch("refuses other batch sizes")
        return graphs

    def _recorded(self, node: LayerNode, batch: int) -> Graph:
        values = {name: self._values[name] for name in (*node.inputs, *node.parameters.values())}
        sources = {name: (tuple(value_at(size, batch) for size in x.shape), x.dtype) for name, x in values.items()}
        return record_layer(self._inference.net, node, sources)

    def refuse_other_batches(self) -> None:
        """If the net takes only multiples of some number of records, the file does too: a Reshape fails for others."""
        unit = math.gcd(*(batch for batch in self._batches if batch not in self._refused))
        if unit == 1:
            return
        add, later = self.add, self.add.nodes[:]
        checked = {}
        for name in self._batched:
            add.scope, rest = f"{name}/needs a multiple of {unit} records", self._values[name].shape[1:]
            # Runtimes merge two Reshapes in a row, and would drop the check.
            groups = add("Slice", add("Reshape", name, [-1, unit, *rest]), [0], [unit], [1])
            checked[name] = add("Reshape", groups, [-1, *rest])
        for node in later:
            node.input[:] = [checked.get(name, name) for name in node.input]
        add.nodes = add.nodes[len(later) :] + later

    def model_proto(self, path: Path) -> Any:
        add, helper, inference = self.add, self.add.onnx.helper, self._inference
        types = output_types(inference) | {name: port.dtype for name, port in self._ports.items()}
        inputs = [
            self._declaration(name, self._values[name].shape if port.shape else (), port.dtype)
            for name, port in self._ports.items()
        ]
        outputs = []
        for name in inference.outputs:
            add.scope, (x, shape, dtype) = name, self._values[name]
            outputs.append(self._declaration(name, shape, types.get(name, dtype)))
            if name not in self._ports:
                x = x if types.get(name, dtype) == dtype else add.cast(x, types[name])
                add.nodes.append(helper.make_node("Identity", [x], [name], f"{name}/output"))
        nodes = add.finished(inference.outputs)
        read = {name for node in nodes for name in node.input}
        arrays = {name: values for name, values in {**self._parameters, **add.constants}.items() if name in read}
        if sum(values.nbytes for values in arrays.values()) > _LARGEST_FILE:
            raise ModelFileError(f"{path}: the weights are over the 2 GB that one ONNX file can hold")
        initializers = [add.onnx.numpy_helper.from_array(np.asarray(values), name) for name, values in arrays.items()]
        opsets = [helper.make_opsetid("", add.opset)]
        return helper.make_model(
            helper.make_graph(nodes, path.stem, inputs, outputs, initializers),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="flowlayers",
        )

    def _declaration(self, name: str, shape: Sequence[Size], dtype: np.dtype) -> Any:
        sizes = [BATCH_AXIS if size == BATCH else size if isinstance(size, int) else None for size in shape]
        return self.add.onnx.helper.make_tensor_value_info(name, self.add.type_of(dtype), sizes)
