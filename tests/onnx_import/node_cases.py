"""The node tests of the `onnx` package, and the rules that say which of them apply to us.

`python -m tests.onnx_import.node_cases` prints the counts that docs/onnx.md gives.
"""

import collections
import functools
import warnings

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import flowlayers as fl
from flowlayers.onnx_import.graph import Node
from flowlayers.onnx_import.operators import OPERATORS, operator_for

TYPES = {
    getattr(TensorProto, name)
    for name in ("FLOAT", "DOUBLE", "BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64")
}
APPLIES = "applies"


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    state = np.random.get_state()
    np.random.seed(0)  # The cases draw their inputs from NumPy's global generator.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    np.random.set_state(state)
    return cases


def nodes_of(graph):
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)
        yield node


def operator_of(model, node):
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    return None if node.domain else operator_for(Node(node.op_type, opset, (), (), {}))


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def verdict(case):
    """APPLIES, or the first rule that leaves the case out. No rule looks at a case's name, or at what we compute."""
    graph = case.model.graph
    nodes = list(nodes_of(graph))
    if any(node.domain or node.op_type not in (*OPERATORS, "Constant") for node in nodes):
        return "an operator that we do not claim"
    if any(node.op_type != "Constant" and not operator_of(case.model, node) for node in nodes):
        return "an operator's form from before opset 11"
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    if not types <= TYPES:
        return "an input or output that is not float32, float64, bool or a whole number of 8 to 64 bits"
    inputs, outputs = ([as_array(value) for value in part] for part in case.data_sets[0])
    known = needed_for_planning(case.model)
    computed = [x for value, x in zip(graph.input, inputs, strict=True) if value.name not in known] + outputs
    if any(x.dtype.kind in "iu" and x.size and not -(2**31) <= int(x.min()) <= int(x.max()) < 2**31 for x in computed):
        return "whole numbers beyond 32 bits"
    given = dict(zip((value.name for value in graph.input), inputs, strict=True))
    for node in nodes:
        if node.op_type == "Dropout" and len(node.input) == 3 and given[node.input[1]] and given[node.input[2]]:
            return "the draws of NumPy's random generator"
    if (len(nodes) > 1 or TensorProto.DOUBLE in types) and not float32_suffices(case, given, outputs):
        return "a need for more than float32, in which the package's own evaluator fails too"
    return APPLIES


@functools.cache
def verdicts():
    return list(map(verdict, all_cases()))


def applying():
    return [case for case, rule in zip(all_cases(), verdicts(), strict=True) if rule == APPLIES]


def float32_suffices(case, inputs, outputs):
    """Asked only of cases in float64, and of operators that are written out as several."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        narrow = {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in inputs.items()}
        try:
            found = ReferenceEvaluator(case.model).run(None, narrow)
        except (TypeError, RuntimeError):  # The evaluator does not mix them with the case's own float64 constants.
            return True
    return all(np.allclose(a, b, case.rtol, case.atol, equal_nan=True) for a, b in zip(found, outputs, strict=True))


def needed_for_planning(model):
    """The values from which sizes, axes and the like come. A real model has these as constants."""
    known = set()
    for node in reversed(list(nodes_of(model.graph))):
        if known.intersection(node.output):
            known.update(value.name for attribute in node.attribute for value in attribute.g.output)
        if operator := operator_of(model, node):
            places = range(len(node.input)) if known.intersection(node.output) else operator.known
            known.update(
                x for place, x in enumerate(node.input) if place in places and place not in operator.shape_only
            )
    return known - {""}


def check(case, folder, device, constant=False):
    """Runs a case with its own tolerances. With `constant`, its inputs are Constant nodes, so that NumPy folds it."""
    for inputs, expected in case.data_sets:
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        graph, known, batch = model.graph, needed_for_planning(model), {}
        for value, array in zip(list(graph.input), map(as_array, inputs), strict=True):
            # A batch cannot be empty, so an empty input becomes a constant too.
            if constant or value.name in known or not array.size:
                graph.input.remove(value)
                made = onnx.helper.make_node("Constant", [], [value.name], value=numpy_helper.from_array(array))
                graph.node.insert(0, made)
            else:
                batch[value.name] = array
                value.CopyFrom(
                    onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, array.shape)
                )
        if not batch:  # A model needs an input.
            graph.input.append(onnx.helper.make_tensor_value_info("unused", TensorProto.FLOAT, [1]))
            batch["unused"] = np.zeros(1, np.float32)
        onnx.save(model, folder / "case.onnx")
        found = fl.load(folder / "case.onnx", device=device).predict(batch)
        for value, wanted in zip(graph.output, map(as_array, expected), strict=True):
            got = found[value.name]
            assert got.shape == wanted.shape, f"{value.name} is {got.shape}, not {wanted.shape}"
            assert got.dtype == (np.float32 if wanted.dtype.kind == "f" else wanted.dtype), f"{value.name}: {got.dtype}"
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(got, wanted)


if __name__ == "__main__":
    print(f"onnx {onnx.__version__} has {len(all_cases())} cases; we claim {len(OPERATORS) + 1} operators")
    for rule, count in collections.Counter(verdicts()).most_common():
        print(f"{count:5} {rule}")
