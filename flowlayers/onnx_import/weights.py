"""Decides which of a file's arrays are the model's parameters, and which stay constants of its graph."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from flowlayers.errors import ModelFileError
from flowlayers.onnx_import.graph import Graph, Node, Weight, all_nodes
from flowlayers.onnx_import.operators import operator_for

LARGEST_CONSTANT = 2**14
"""A float array with more values is stored among the weights even if it is not learned, to keep the header short."""

_MOST_COPIES = 64
_TORCH_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_LITERALS_AS_INITIALIZERS = ("tf2onnx", "flowlayers")
"""These producers, Paddle and torch.export write the numbers in a formula, such as GELU's 0.5, as they do weights."""
_MODULE_PATH = re.compile(r"(?!\d+$)[\w.]+")
"""How TorchScript's exporter names a module's own arrays. What it folds has a number, or "onnx::" in its name."""
_PADDLE_NAME = re.compile(r"\.[wb]_\d+$|helper\.constant\.")
_VARIABLE_NAME = re.compile(r"\.[wb]_\d+|ReadVariableOp")
"""What Paddle and TensorFlow put into the names of their variables."""
_WEIGHT_INPUTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "RMSNormalization"), (1, 2)),
    **dict.fromkeys((f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer")), (1, 2)),
}


@dataclass(frozen=True)
class Provenance:
    """What a file says of where its arrays came from. `notes` is the metadata of its graph."""

    producer: str
    notes: Mapping[str, str]
    initializers: Collection[str]

    def torch_names(self, kind: str) -> set[str]:
        """The arrays that torch.export lists as a "PARAMETER" or a "BUFFER"."""
        return set(re.findall(rf": {kind} target='([^'\n]*)'", str(self.notes.get(_TORCH_SIGNATURE, ""))))


def separate_weights(graph: Graph, provenance: Provenance) -> tuple[Graph, dict[str, np.ndarray]]:
    """Returns the graph with only what its outputs need, and the values of its weights."""
    initializers = set(provenance.initializers)
    parameters, buffers = provenance.torch_names("PARAMETER"), provenance.torch_names("BUFFER")
    if provenance.producer == "pytorch" and _TORCH_SIGNATURE not in provenance.notes:
        graph = _untied(graph, initializers)
        parameters = set(filter(_MODULE_PATH.fullmatch, initializers))
    graph = _pruned(graph)
    _check_copies(graph)
    settings, data, statistics, weight_inputs = _uses(graph, parameters)
    floats = {name: x for name, x in graph.constants.items() if x.dtype.kind == "f" and x.size}
    # Paddle does not always sign its files.
    is_paddle = "paddle" in provenance.producer.lower() or any(map(_PADDLE_NAME.search, graph.constants))
    if is_paddle and initializers.isdisjoint(floats):  # Some of its versions write the weights as Constant nodes.
        initializers.update(floats)
    has_literals = is_paddle or provenance.producer in _LITERALS_AS_INITIALIZERS or _TORCH_SIGNATURE in provenance.notes
    weights = {}
    for name, values in floats.items():
        if name in settings or name not in data or name in graph.outputs:
            continue
        is_variable = name in weight_inputs or name in parameters or _VARIABLE_NAME.search(name)
        is_literal = has_literals and values.size == 1 and not is_variable and name not in statistics
        if name in initializers and not is_literal:
            is_fixed = name in statistics or name in buffers or bool(np.isinf(values).any())
            weights[name] = Weight(values.shape, learned=not is_fixed)
        elif values.size > LARGEST_CONSTANT:
            weights[name] = Weight(values.shape, learned=False)
    constants = {name: values for name, values in graph.constants.items() if name not in weights}
    return replace(graph, constants=constants, weights=weights), {name: floats[name] for name in weights}


def _check_copies(graph: Graph) -> None:
    """One array has several names if it is in a function, or was untied. Each of them may become a copy."""
    stored = sum({id(values): values.size for values in graph.constants.values()}.values())
    if (named := sum(values.size for values in graph.constants.values())) > max(2**24, _MOST_COPIES * stored):
        raise ModelFileError(f"is too large: it stores {stored:,} values, but its copies of them come to {named:,}")


def _untied(graph: Graph, initializers: set[str]) -> Graph:
    """Gives each parameter its own array again, and adds its name to `initializers`.

    Of parameters that happen to be equal, as fresh biases are, TorchScript's exporter writes one. The others become an
    Identity of that.
    """
    constants, nodes = dict(graph.constants), []
    for node in graph.nodes:
        is_copy = (
            node.operator == "Identity" and node.inputs[0] in initializers and node.outputs[0] not in graph.outputs
        )
        # The exporter's names for computed values start with a slash.
        if is_copy and not node.outputs[0].startswith("/"):
            constants[node.outputs[0]] = constants[node.inputs[0]]
            initializers.add(node.outputs[0])
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes), constants=constants)


def _pruned(graph: Graph) -> Graph:
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(filter(None, node.outputs)):
            nodes.append(node)
            for inner in all_nodes([node]):
                needed.update(inner.inputs, *(branch.outputs for branch in inner.branches))
    constants = {name: values for name, values in graph.constants.items() if name in needed}
    return replace(graph, nodes=tuple(reversed(nodes)), constants=constants)


def _uses(graph: Graph, parameters: Collection[str]) -> tuple[set[str], set[str], set[str], set[str]]:
    """Follows each value to its uses, and returns four sets of names.

    They are the values that must be known when a plan is made, those that are computed with, those that are running
    statistics, and those that an operator such as Conv takes as its weight or bias. A bound or an exponent counts
    as computed with only if it comes from one of the `parameters`, as in GeM pooling.
    """
    known: set[str] = set()
    statistics: set[str] = set()
    weight_inputs: set[str] = set()
    data, from_parameters = set(graph.outputs), set(parameters)
    for node in all_nodes(graph.nodes):
        if not from_parameters.isdisjoint(node.inputs):
            from_parameters.update(filter(None, node.outputs))
    for node in reversed(list(all_nodes(graph.nodes))):
        operator = operator_for(node)
        assert operator is not None
        for names in (known, data):
            if not names.isdisjoint(filter(None, node.outputs)):
                names.update(*(branch.outputs for branch in node.branches))
        is_known, is_data = (not names.isdisjoint(filter(None, node.outputs)) for names in (known, data))
        for place, name in enumerate(node.inputs):
            if place in operator.shape_only:
                continue
            if is_known or place in operator.known:
                known.add(name)
            elif is_data and (place not in operator.settings or name in from_parameters):
                data.add(name)
        _note_roles(node, statistics, weight_inputs)
    return known, data, statistics, weight_inputs


def _note_roles(node: Node, statistics: set[str], weight_inputs: set[str]) -> None:
    if node.operator == "BatchNormalization":
        statistics.update(node.inputs[3:])
    weight_inputs.update(
        name for place, name in enumerate(node.inputs) if place in _WEIGHT_INPUTS.get(node.operator, ())
    )
    if node.operator in ("Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Transpose"):
        for names in (statistics, weight_inputs):
            if node.outputs[0] in names:
                names.add(node.inputs[0])
