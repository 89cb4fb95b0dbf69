"""Collects the nodes and the constants of an ONNX graph."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from flowlayers.extras import extra
from flowlayers.interop.onnx.export.formulas import Formula, Size

LEAST_OPSET = 17
INT64 = np.dtype(np.int64)


class Builder:
    """Values are known by their names, which start with the current `scope`.

    The batch size is the length of the value that is named `batch_source`. No new value gets a name that is `taken`.
    """

    def __init__(self, batch_source: str, taken: Collection[str]) -> None:
        self.onnx = extra("onnx", "onnx", "writing ONNX")
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self.scope, self.opset = "", LEAST_OPSET
        self._batch_source, self._taken = batch_source, taken
        self._known: dict[Hashable, str] = {}

    def __call__(self, operator: str, *inputs: Any, opset: int = LEAST_OPSET, **attributes: Any) -> str:
        """Adds a node that needs `opset`, and returns its output.

        An input is a value's name, None for one that is left out, a list of sizes, or a NumPy array or scalar.
        """
        names = [self._input(each) for each in inputs]
        name = self._new_name(f"{operator}{len(self.nodes)}")
        self.nodes.append(self.onnx.helper.make_node(operator, names, [name], name, **attributes))
        self.opset = max(self.opset, opset)
        return name

    def _new_name(self, stem: str) -> str:
        name = f"{self.scope}/{stem}"
        while name in self._taken:
            name += "_"
        return name

    def _input(self, given: Any) -> str:
        if given is None or isinstance(given, str):
            return given or ""
        return self.sizes(given) if isinstance(given, list) else self.constant(given)

    def constant(self, values: Any, dtype: Any = None) -> str:
        """Equal constants are stored once. Floats become float32."""
        array = np.asarray(values)
        with np.errstate(over="ignore"):
            array = array.astype(dtype or (np.float32 if array.dtype.kind == "f" else array.dtype), order="C")
        key = array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        if key not in self._known:
            self._known[key] = self._new_name(f"constant{len(self.constants)}")
            self.constants[self._known[key]] = array
        return self._known[key]

    def type_of(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=self.type_of(dtype))

    def formula(self, x: Any) -> str:
        """The value of a formula, a number or an array, in int64 or float32."""
        if not isinstance(x, Formula):
            return self.constant(x, np.float32 if np.asarray(x).dtype.kind == "f" else INT64)
        if x.operator == "Batch":
            if x not in self._known:
                self._known[x] = self("Gather", self("Shape", self._batch_source), np.int64(0))
            return self._known[x]
        if x.operator == "Float":
            return self.cast(self.formula(x.operands[0]), np.float32)
        if x.operator == "Indices":
            size, shape = x.operands
            return self("Reshape", self("Range", np.int64(0), self.formula(size), np.int64(1)), list(shape))
        return self(x.operator, *map(self.formula, x.operands))

    def sizes(self, sizes: Sequence[Size]) -> str:
        """A vector of int64."""
        if not any(isinstance(size, Formula) for size in sizes):
            return self.constant(sizes, INT64)
        if (key := tuple(sizes)) not in self._known:
            parts = [self("Unsqueeze", self.formula(x), [0]) if isinstance(x, Formula) else [x] for x in sizes]
            self._known[key] = self("Concat", *parts, axis=0)
        return self._known[key]

    def reshape(self, x: str, shape: Sequence[Size]) -> str:
        """Where one size depends on the batch, it is left to the runtime, so that usual nets compute no shapes."""
        free = [size for size in shape if isinstance(size, Formula)]
        if len(free) <= 1 and 0 not in shape:
            return self("Reshape", x, [-1 if size in free else size for size in shape])
        return self("Reshape", x, list(shape), allowzero=1)

    def transpose(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def finished(self, outputs: Sequence[str]) -> list[Any]:
        """The nodes on which the outputs depend, as the highest opset that one of them needs has them."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                kept.append(node)
        for node in kept:
            if self.opset >= 18 and node.op_type in ("ReduceMax", "ReduceMean", "ReduceMin"):
                (axes,) = (attribute for attribute in node.attribute if attribute.name == "axes")
                node.input.append(self.sizes(list(axes.ints)))
                node.attribute.remove(axes)
        return kept[::-1]
