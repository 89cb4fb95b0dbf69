"""An ONNX graph whose values support NumPy's operators, so that running a layer's formula on them exports it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from flowlayers.extras import extra
from flowlayers.interop.inference_graph import NotExportable

_ARITHMETIC = {
    **{name: name.title() for name in ("add", "sqrt", "floor", "exp", "log", "tanh", "less", "greater", "equal")},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "absolute": "Abs", "power": "Pow"},
    **{
        "maximum": "Max",
        "minimum": "Min",
        "sign": "Sign",
        "less_equal": "LessOrEqual",
        "greater_equal": "GreaterOrEqual",
    },
}
_LOGIC = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
_BOOLEAN_OPERATORS = {"Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual", *_LOGIC.values()}
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "not_equal": lambda a, b: ~(a == b),
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "log1p": lambda x: np.log(1 + x),
    "expm1": lambda x: np.exp(x) - 1,
    "zeros_like": lambda x: np.where(x == 0, 0, 0),
    "ones_like": lambda x: np.where(x == 0, 1, 1),
}


class Graph:
    """Collects ONNX nodes and constants. Their names start with the current `scope`."""

    def __init__(self) -> None:
        self.onnx = extra("onnx", "onnx", "writing ONNX")
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}
        self.scope = ""

    def constant(self, values: Any, name: str | None = None) -> Symbol:
        """Adds a constant. A list, such as one of axes, or an int64 array becomes int64, and all else float32."""
        array = np.asarray(values)
        is_whole = isinstance(values, list) or (isinstance(values, np.ndarray) and array.dtype == np.int64)
        name = name or f"{self.scope}/constant{len(self.constants)}"
        self.constants[name] = self.onnx.numpy_helper.from_array(
            array.astype(np.int64 if is_whole else np.float32), name
        )
        return Symbol(self, name)

    def apply(self, operator: str, *inputs: Any, count: int | None = None, **attributes: Any) -> Any:
        """Adds a node, and returns its output, or a list of `count` outputs. An input of None is an omitted one."""
        names = ["" if x is None else (x if isinstance(x, Symbol) else self.constant(x)).name for x in inputs]
        name = f"{self.scope}/{operator}{len(self.nodes)}"
        outputs = [Symbol(self, f"{name}:{index}", operator in _BOOLEAN_OPERATORS) for index in range(count or 1)]
        self.nodes.append(self.onnx.helper.make_node(operator, names, [y.name for y in outputs], name, **attributes))
        return outputs if count else outputs[0]

    def as_float(self, x: Any) -> Any:
        if isinstance(x, Symbol):
            return self.apply("Cast", x, to=self.onnx.TensorProto.FLOAT) if x.is_boolean else x
        return self.constant(np.asarray(x, np.float32))


class Symbol(NDArrayOperatorsMixin):
    """A value of the graph."""

    def __init__(self, graph: Graph, name: str, is_boolean: bool = False) -> None:
        self.graph, self.name, self.is_boolean = graph, name, is_boolean

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        return self.__array_function__(ufunc, (), arguments, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        graph, name = self.graph, function.__name__
        if name in _COMPOSITES:
            return _COMPOSITES[name](*arguments, **options)
        if name in _LOGIC:
            return graph.apply(_LOGIC[name], *arguments)
        if name == "where":
            condition = (
                arguments[0] if getattr(arguments[0], "is_boolean", False) else graph.as_float(arguments[0]) != 0
            )
            return graph.apply("Where", condition, *map(graph.as_float, arguments[1:]))
        if name not in _ARITHMETIC:
            raise NotExportable(f"that uses np.{name}")
        return graph.apply(_ARITHMETIC[name], *map(graph.as_float, arguments))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotExportable(f"that uses .{name}")
