"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.onnx_import.operators.normalization import FloatType
from flowlayers.onnx_import.operators.reductions import softmax
from flowlayers.onnx_import.operators.table import Flag, operator
from flowlayers.onnx_import.operators.values import Value, is_whole, positions, tensor_of


@operator("MatMul", folds=False)
def _matmul(a: Value, b: Value) -> Value:
    if not is_whole(a):
        return a @ b
    # The kernel for products takes floats, which would round whole numbers.
    rows, columns = (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b)
    return (rows[..., None] * columns[..., None, :, :]).sum(-2).reshape((a @ b).shape)


@operator("Gemm", folds=False)
def _gemm(
    a: Value, b: Value, c: Value = None, *, alpha: float = 1.0, beta: float = 1.0, transA: Flag = 0, transB: Flag = 0
) -> Value:
    validation.require(b.ndim == 2, "expects a matrix as its second input")
    y = _matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta != 0:
        np.broadcast_to(c, y.shape)  # This refuses a `c` that would enlarge the result.
        y = y + (c if beta == 1 else beta * c)
    return y.astype(a.dtype)


@operator("Einsum", folds=False)
def _einsum(*operands: Value, equation: str) -> Value:
    validation.require(not any(map(is_whole, operands)), "is supported only for floats")
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    terms, factors = zip(*map(_diagonal, given.split(","), operands), strict=True)
    validation.require(len(given.split(",")) == len(operands), f"{equation!r} does not fit {len(operands)} inputs")
    return np.einsum(f"{','.join(terms)}->{result}", *factors)


def _diagonal(term: str, x: Value) -> tuple[str, Value]:
    """Takes the diagonal for each letter that `term` repeats, which the einsum of tensors does not do."""
    while repeated := next((letter for letter in term if letter.isalpha() and term.count(letter) > 1), None):
        places = term.index(repeated), term.rindex(repeated)
        first, last = (place - len(term) if "." in term[:place] else place for place in places)
        validation.require(x.shape[first] == x.shape[last], f"the axes named {repeated!r} differ in size")
        along = positions(x.shape[first])
        one, other = (np.moveaxis(along.reshape((-1,) + (1,) * (x.ndim - 1)), 0, axis) for axis in (first, last))
        x, term = np.where(tensor_of(one) == other, x, 0).sum(last), term[: places[1]] + term[places[1] + 1 :]
    return term, x


@operator("Attention", since=23, gives=4, folds=False)
def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value = None,
    past_key: Value = None,
    past_value: Value = None,
    lengths: Value = None,
    *,
    is_causal: Flag = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: FloatType = 1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Value, Value, Value, Value]:
    """Inputs are (batch, heads, length, size), or (batch, length, heads·size). A query that sees no key gives zeros."""
    is_packed = query.ndim == 3
    if is_packed:
        query, key, value = map(_by_head, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    offset = 0 if lengths is None else lengths.reshape(-1, 1, 1, 1) - query.shape[2]
    if past_key is not None or past_value is not None:
        validation.require(past_key is not None and past_value is not None, "needs both a past key and a past value")
        key, value = np.concatenate([past_key, key], 2), np.concatenate([past_value, value], 2)
        offset = past_key.shape[2]
    sharing = query.shape[1] // key.shape[1]
    keys, values = (x if sharing == 1 else np.repeat(x, sharing, 1) for x in (key, value))
    raw = (query * (1 / math.sqrt(query.shape[3]) if scale is None else scale)) @ keys.mT
    capped = softcap * np.tanh(raw / softcap) if softcap > 0 else raw

    columns = tensor_of(positions(keys.shape[2]))
    ahead = columns - (tensor_of(positions(query.shape[2]))[:, None] + offset)
    limits = [
        *([ahead <= 0] if is_causal else []),
        *([ahead >= -left_window_size] if left_window_size >= 0 else []),
        *([ahead <= right_window_size] if right_window_size >= 0 else []),
        *([] if lengths is None else [columns < lengths.reshape(-1, 1, 1, 1)]),
    ]
    if terms := [_as_bias(each, keys.shape[2]) for each in (mask, *limits) if each is not None]:
        bias = sum(terms[1:], terms[0])
        biased, sees_nothing = capped + bias, bias.max(-1, keepdims=True) == -np.inf
        weights = np.where(sees_nothing, 0, softmax(np.where(sees_nothing, 0, biased), -1))
    else:
        biased, weights = capped, softmax(capped, -1)
    y = weights @ values
    y = y.transpose(0, 2, 1, 3).reshape(y.shape[0], y.shape[2], -1) if is_packed else y
    return y, key, value, (raw, capped, biased, weights)[qk_matmul_output_mode]


def _by_head(x: Value, heads: int) -> Value:
    return x.reshape(*x.shape[:2], validation.whole("the number of heads", heads), -1).transpose(0, 2, 1, 3)


def _as_bias(mask: Any, keys: int) -> Value:
    """What a mask adds to the scores. One that is too short hides the keys beyond it."""
    bias = np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask.astype(float)
    missing = keys - bias.shape[-1]
    return np.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, missing)], constant_values=-np.inf) if missing else bias
