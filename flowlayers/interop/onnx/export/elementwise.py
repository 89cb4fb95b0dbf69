"""The elementwise functions in ONNX's operators, with NumPy's results where the two differ."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowlayers.interop.inference_graph import NotExportable
from flowlayers.interop.onnx.export.builder import INT64, Builder
from flowlayers.tensor.elementwise import FUNCTIONS
from flowlayers.tensor.shapes import BOOL, FLOAT, INT
from flowlayers.tensor.tensor import Tensor

_OPERATORS = {
    **{name: name.title() for name in ("add", "sqrt", "exp", "log", "tanh", "floor", "erf", "relu", "sigmoid")},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg", "absolute": "Abs"},
    **{"maximum": "Max", "minimum": "Min", "less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"},
    "where": "Where",
}
_LOGIC = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
_OTHERS = ("not_equal", "to_float", "to_int", "floor_divide", "right_shift")


def is_written_directly(name: str) -> bool:
    """Whether `write_function` takes the function. Any other is written as what `defined` records."""
    return name in (*_OPERATORS, *_LOGIC, *_OTHERS)


def defined(name: str, *arguments: Tensor) -> Any:
    """Records a function in terms of simpler ones."""
    if (definition := FUNCTIONS[name].definition) is None:
        raise NotExportable(f"that uses {name}")
    return definition(*arguments)


def write_function(add: Builder, name: str, dtype: np.dtype, *inputs: str) -> str:
    """`dtype` is that of the result."""
    if name in ("to_float", "to_int"):
        return add.cast(inputs[0], FLOAT if name == "to_float" else INT)
    if name == "not_equal":
        return add("Not", add("Equal", *inputs))
    if name == "where" and dtype == BOOL:  # onnxruntime has no Where for booleans.
        test, chosen, other = inputs
        return add("Or", add("And", test, chosen), add("And", add("Not", test), other))
    if name in _LOGIC and dtype == BOOL:
        return add(_LOGIC[name], *inputs)
    if name == "invert":
        return add("Sub", np.int32(-1), *inputs)
    if name in _LOGIC:
        return add(f"Bitwise{_LOGIC[name]}", *inputs, opset=18)
    if name == "floor_divide":
        # NumPy gives 0 where a runtime would stop, or crash.
        by_zero = add("Equal", inputs[1], np.int32(0))
        divisor = add.cast(add("Where", by_zero, np.int32(1), inputs[1]), INT64)
        return add("Where", by_zero, np.int32(0), _floor_divide(add, inputs[0], divisor))
    if name == "right_shift":
        # BitShift takes no signed numbers. In NumPy, any count outside 0 to 31 leaves just the sign.
        count = add("Where", add("Less", inputs[1], np.int32(0)), np.int32(31), add("Min", inputs[1], np.int32(31)))
        return _floor_divide(add, inputs[0], add("Gather", 2 ** np.arange(32, dtype=INT64), count))
    return add(_OPERATORS[name], *inputs)


def _floor_divide(add: Builder, x: str, divisor: str) -> str:
    """Div rounds towards zero, but Mod has the divisor's sign. In int64, taking the remainder off cannot overflow."""
    x = add.cast(x, INT64)
    return add.cast(add("Div", add("Sub", x, add("Mod", x, divisor)), divisor), INT)
