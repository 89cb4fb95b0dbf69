"""The operators whose results are known when a plan is made: shapes, ranges, and the choice of a branch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.onnx_import.graph import TYPES, Branch
from flowlayers.onnx_import.operators.elementwise import TypeNumber
from flowlayers.onnx_import.operators.table import Context, operator
from flowlayers.onnx_import.operators.values import Value, check_table, positions, sizes_of


@operator("If", known=[0], gives=None)
def _if(condition: np.ndarray, *, then_branch: Branch, else_branch: Branch) -> Branch:
    """Only the branch that is returned is run, so the other may not fit the shapes."""
    return then_branch if condition.item() else else_branch


@operator("Shape", shape_only=[0])
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", shape_only=[0])
def _size(x: Value) -> np.ndarray:
    return np.array(x.size, np.int64)


@operator("ConstantOfShape", known=[0])
def _constant_of_shape(shape: np.ndarray, *, value: np.ndarray | None = None) -> np.ndarray:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), sizes_of(shape))


@operator("Range", known=[0, 1, 2])
def _range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: Literal[1] = 1) -> np.ndarray:
    validation.require(delta.item() != 0, "delta cannot be 0")
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    return start.reshape(()) + positions(count).astype(start.dtype) * delta.reshape(())


@operator("EyeLike", shape_only=[0])
def _eye_like(x: Value, *, dtype: TypeNumber | None = None, k: int = 0, context: Context) -> np.ndarray:
    rows, columns = x.shape
    check_table(x.size)
    return np.eye(rows, columns, k, context.types[0] if dtype is None else TYPES[dtype])


@operator("NonZero", known=[0])
def _non_zero(x: np.ndarray) -> np.ndarray:
    check_table(x.size * x.ndim)
    return np.argwhere(x).T.astype(np.int64)


def _of_constants(function: np.ufunc) -> Callable[..., np.ndarray]:
    def apply(x: np.ndarray) -> np.ndarray:
        check_table(x.size)
        return function(x)

    return apply


# No kernel has these, but position encodings take them of constants.
operator("Sin", known=[0])(_of_constants(np.sin))
operator("Cos", known=[0])(_of_constants(np.cos))
