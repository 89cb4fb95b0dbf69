"""Finds the groups of operations for which ONNX has one operator, whichever layer recorded them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flowlayers.interop.onnx.export.builder import Builder
from flowlayers.interop.onnx.export.free_batch import Span, spans_of
from flowlayers.interop.onnx.export.matching import Match, function_of, matches
from flowlayers.interop.onnx.export.products import write_gemm, write_transposed_convolution
from flowlayers.tensor import image_ops, ops
from flowlayers.tensor.graph import Node
from flowlayers.tensor.shapes import FLOAT, INT, inverse_order


def write_pattern(add: Builder, node: Node, names: Mapping[Node, str]) -> str | None:
    """Writes the operator of which `node` is the result, if there is one. `names` has the earlier nodes."""
    if node.dtype == FLOAT:
        for pattern, write in _PATTERNS:
            for nodes in matches(pattern, node, {}):
                if result := write(add, Match(node, nodes, names)):
                    return result
    return None


def _named(name: str, pattern: Any) -> Any:
    return ("as", pattern, name)


def _product_of(a: Any, b: Any, c: Any) -> list[Any]:
    return [("multiply", ("multiply", x, y), z) for x, y, z in ((a, b, c), (a, c, b), (b, c, a))]


def _affine(core: Any) -> list[Any]:
    scaled = ("multiply", core, "weight")
    return [("add", scaled, "bias"), scaled, ("add", core, "bias"), core]


def _over_root(x: Any, variance: Any) -> list[Any]:
    """x / √(variance + epsilon)."""
    total = ("add", variance, "#epsilon")
    return [("multiply", x, _inverse_root(total)), ("divide", x, ("sqrt", total))]


def _inverse_root(x: Any) -> list[Any]:
    return [("divide", 1, ("sqrt", x)), ("power", x, -0.5)]


def _mean_square(x: Any) -> Any:
    return ("divide", _named("squares", ("sum", [("multiply", x, x), ("power", x, 2)])), "count")


def _at_least(x: Any, low: Any) -> Any:
    return ("where", ("less", x, low), low, x)


def _at_most(x: Any, high: Any) -> Any:
    return ("where", ("less", high, x), high, x)


def _clipped(x: Any, low: Any, high: Any) -> Any:
    return _at_most(_at_least(x, low), high)


_CENTRED = ("subtract", "x", ("divide", _named("total", ("sum", "x")), "count"))
_NORMALISED = _over_root(_CENTRED, _mean_square(_CENTRED))
_DEVIATION = ("subtract", "x", "mean")
_GAIN = ("divide", "weight", ("sqrt", ("add", "variance", "#epsilon")))
_BY_STATISTICS = [
    ("multiply", _DEVIATION, ("multiply", _inverse_root(("add", "variance", "#epsilon")), "weight")),
    ("multiply", _DEVIATION, [_GAIN, _named("gain", ("reshape", _GAIN))]),
]
_LRN_BASE = ("add", "#bias", [("multiply", "#gain", "window"), "window"])
_SHIFTED = ("subtract", "x", _named("largest", ("max", "x")))
_POWERS = ("exp", _SHIFTED)
_TOTAL = _named("total", ("sum", _POWERS))
_IS_LARGEST = ("equal", _SHIFTED, 0)
_TOTAL_LESS_ONE = (
    "add",
    _named("total", ("sum", ("where", _IS_LARGEST, ("expm1", _SHIFTED), _POWERS))),
    ("subtract", _named("ties", ("sum", ("to_float", _IS_LARGEST))), 1),
)
_ERF_GATE = ("add", 1, ("erf", [("multiply", "x", math.sqrt(0.5)), ("divide", "x", math.sqrt(2))]))
_CUBIC = [("multiply", ("multiply", ("multiply", 0.044715, "x"), "x"), "x"), ("multiply", 0.044715, ("power", "x", 3))]
_TANH_GATE = ("add", 1, ("tanh", ("multiply", math.sqrt(2 / math.pi), ("add", "x", _CUBIC))))
_RAMP = ("add", ("multiply", "x", 1 / 6), 0.5)
_HARD_SIGMOID = ("where", ("less_equal", "x", -3), 0, ("where", ("less_equal", 3, "x"), 1, _RAMP))


def _normalisation(add: Builder, match: Match) -> str | None:
    shape, axes, epsilon = match.result.shape, match.axes("total"), match.number("#epsilon")
    if axes != match.axes("squares") or not match.is_mean("total", "count") or shape != match.nodes["x"].shape:
        return None
    is_instance = len(shape) > 3 and list(axes) == [axis for axis in range(2, len(shape)) if shape[axis] != 1]
    for spanned in [(1,), axes] if is_instance else [axes]:
        weight, bias = match.vector(add, "weight", spanned, 1), match.vector(add, "bias", spanned, 0)
        if weight and bias and spanned is not axes:
            return add("InstanceNormalization", match["x"], weight, bias, epsilon=epsilon)
        if weight and bias:
            order = (*(axis for axis in range(len(shape)) if axis not in axes), *axes)
            y = add(
                "LayerNormalization", add.transpose(match["x"], order), weight, bias, axis=-len(axes), epsilon=epsilon
            )
            return add.transpose(y, inverse_order(order))
    return None


def _rms_normalisation(add: Builder, match: Match) -> str | None:
    """ONNX has an operator only from opset 23 on. This is the form that onnxruntime fuses."""
    if not match.is_mean("squares", "count"):
        return None
    axes = [axis - len(match.result.shape) for axis in match.axes("squares")]
    mean = add("ReduceMean", add("Pow", match["x"], np.float32(2)), axes=axes)
    return add("Div", match["x"], add("Sqrt", add("Add", mean, match["#epsilon"])))


def _batch_normalisation(add: Builder, match: Match) -> str | None:
    if len(match.result.shape) < 2 or match.result.shape != match.nodes["x"].shape:
        return None
    defaults = {"weight": 1, "bias": 0, "mean": None, "variance": None}
    vectors = [match.vector(add, key, (1,), default) for key, default in defaults.items()]
    if "gain" in match.nodes:  # The weight and the variance were vectors, and only their quotient was reshaped.
        shapes = {match.nodes[key].shape for key in ("weight", "variance")}
        if shapes != {match.result.shape[1:2]} or not match.vector(add, "gain", (1,)):
            return None
        vectors[0], vectors[3] = match["weight"], match["variance"]
    return add("BatchNormalization", match["x"], *vectors, epsilon=match.number("#epsilon")) if all(vectors) else None


def _local_response(add: Builder, match: Match) -> str | None:
    """The window must be a sum of x², padded along the channels, at each shift."""
    x, rest, parts = match.nodes["x"], match.nodes["window"], []
    while function_of(rest) == "add":
        rest, last = rest.inputs
        parts.append(last)
    parts, padded = [rest, *parts[::-1]], rest.inputs[0] if isinstance(rest.op, ops.Slice) else rest
    margin, unpadded = len(parts) // 2, (0, 0)
    if len(x.shape) != 4 or padded.op != ops.Pad((unpadded, (margin, margin), unpadded, unpadded)):
        return None
    if len(parts) % 2 == 0 or not any(matches(("multiply", "x", "x"), padded.inputs[0], {"x": x})):
        return None
    for shift, part in enumerate(parts):
        spans = tuple(Span(shift if axis == 1 else 0, size, 1, False) for axis, size in enumerate(x.shape))
        if not isinstance(part.op, ops.Slice) or part.inputs != (padded,) or spans_of(part.op) != spans:
            return None
    alpha = len(parts) * (match.number("#gain") if "#gain" in match.nodes else 1.0)
    beta = -match.number("#exponent")
    if alpha <= 0 or beta <= 0:  # Runtimes refuse these.
        return None
    return add("LRN", match["x"], size=len(parts), alpha=alpha, beta=beta, bias=match.number("#bias"))


def _softmax(operator: str) -> Callable[[Builder, Match], str | None]:
    def write(add: Builder, match: Match) -> str | None:
        axes = match.axes("total")
        is_alike = all(match.axes(key) == axes for key in ("largest", "ties") if key in match.nodes)
        return add(operator, match["x"], axis=axes[0]) if len(axes) == 1 and is_alike else None

    return write


def _gelu(add: Builder, match: Match) -> str:
    """ONNX has an operator only from opset 20 on. This is the form that runtimes fuse."""
    gate = add("Add", add("Erf", add("Div", match["x"], np.float32(math.sqrt(2)))), np.float32(1))
    return add("Mul", add("Mul", match["x"], gate), np.float32(0.5))


def _mean(add: Builder, match: Match) -> str | None:
    if not match.is_mean("total", "count"):
        return None
    shape, axes = match.nodes["x"].shape, match.axes("total")
    is_pooling = len(shape) == 4 and axes == (2, 3)
    y = add("GlobalAveragePool", match["x"]) if is_pooling else add("ReduceMean", match["x"], axes=axes)
    return y if match.nodes["total"].shape == match.result.shape else add.reshape(y, match.result.shape)


def _hard_sigmoid(add: Builder, match: Match) -> str:
    return add("HardSigmoid", match["x"], alpha=match.number("#slope"), beta=match.number("#shift"))


def _clip(add: Builder, match: Match) -> str | None:
    if any(match.nodes[key].shape for key in ("low", "high") if key in match.nodes):
        return None
    # A bound that is left out would be the largest finite number, and not infinity.
    low, high = (
        match[key] if key in match.nodes else np.float32(end) for key, end in (("low", -np.inf), ("high", np.inf))
    )
    return add("Clip", match["x"], low, high)


def _leaky_relu(add: Builder, match: Match) -> str | None:
    if match.result.shape != match.nodes["x"].shape:
        return None
    slope = match.number("slope")
    return add("PRelu", match["x"], match["slope"]) if slope is None else add("LeakyRelu", match["x"], alpha=slope)


def _with_bias(add: Builder, match: Match) -> str | None:
    node = match.nodes["product"]
    if not isinstance(node.op, ops.Contract | image_ops.TransposedConvolution) or node.shape != match.result.shape:
        return None
    if len(node.shape) < 2 or not (bias := match.vector(add, "bias", (1,))):
        return None
    inputs = [match.names[source] for source in node.inputs]
    if isinstance(node.op, ops.Contract):
        return write_gemm(add, node.op, *inputs, bias)
    return write_transposed_convolution(add, node, node.op, *inputs, bias)


def _look_up(add: Builder, match: Match) -> str | None:
    """Indexing by a tensor is recorded as a sum over all rows of the one that is wanted."""
    rows, wanted, numbers = (match.nodes[key] for key in ("rows", "wanted", "numbers"))
    if len(rows.shape) != 2 or wanted.shape[-2:] != (1, 1) or match.axes("total") != (len(wanted.shape) - 2,):
        return None
    count, op = rows.shape[0], numbers.op
    if wanted.dtype != INT or not isinstance(count, int) or numbers.shape != (count, 1):
        return None
    if not isinstance(op, ops.Constant) or not np.array_equal(op.values, np.arange(count)[:, None]):
        return None
    index = add("Min", add("Max", match["wanted"], np.int32(0)), np.int32(count - 1))
    found = add("Gather", match["rows"], add("Squeeze", index, [-1]))
    return add("Where", add("Equal", index, match["wanted"]), found, np.float32(0))


_PATTERNS: list[tuple[Any, Callable[[Builder, Match], str | None]]] = [
    (_affine(_NORMALISED), _normalisation),
    (
        [("add", _BY_STATISTICS, "bias"), _BY_STATISTICS, *_affine(_over_root(_DEVIATION, "variance"))],
        _batch_normalisation,
    ),
    (_over_root("x", _mean_square("x")), _rms_normalisation),
    (("divide", _POWERS, _TOTAL), _softmax("Softmax")),
    (("subtract", _SHIFTED, [("log", _TOTAL), ("log1p", _TOTAL_LESS_ONE)]), _softmax("LogSoftmax")),
    (_product_of(0.5, "x", _ERF_GATE), _gelu),
    (_product_of(0.5, "x", _TANH_GATE), lambda add, match: add("Gelu", match["x"], approximate="tanh", opset=20)),
    (("multiply", "x", ("power", _LRN_BASE, "#exponent")), _local_response),
    (("multiply", "x", [_HARD_SIGMOID, _clipped(_RAMP, 0, 1)]), lambda add, match: add("HardSwish", match["x"])),
    (_HARD_SIGMOID, lambda add, match: add("HardSigmoid", match["x"], alpha=1 / 6, beta=0.5)),
    (_clipped(("add", ("multiply", "x", "#slope"), "#shift"), 0, 1), _hard_sigmoid),
    ([_clipped("x", "low", "high"), _at_least("x", "low"), _at_most("x", "high")], _clip),
    (("where", [("less_equal", "x", 0), ("less", "x", 0)], ("multiply", "slope", "x"), "x"), _leaky_relu),
    (("where", [("less", 0, "x"), ("less_equal", 0, "x")], "x", ("multiply", "slope", "x")), _leaky_relu),
    (("divide", [_named("total", ("sum", "x")), ("reshape", _named("total", ("sum", "x")))], "count"), _mean),
    (("add", "product", "bias"), _with_bias),
    (_named("total", ("sum", ("where", ("equal", "wanted", "numbers"), "rows", 0))), _look_up),
]
"""Each pattern with what writes it, or gives None if the shapes do not suit the operator. The first that does wins."""
