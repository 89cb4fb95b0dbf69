"""The symbols with which layers are wired into a graph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowlayers.errors import NetError
from flowlayers.layers.validation import fits_an_array, is_whole
from flowlayers.tensor.shapes import FLOAT, INT

_serials = itertools.count()


class Input:
    """The field `name` of each batch. `shape` is one record's.

    A net takes batches of any size. `batch_size` is only the size at which it is checked and summarised. `dtype` is
    float or int. By default, an input that is read only as a classifier's labels is int, and any other is float.
    """

    def __init__(self, name: str, shape: Sequence[int] = (), *, batch_size: int = 1, dtype: Any = None) -> None:
        if not isinstance(shape, Sequence) or not all(is_whole(size) and size > 0 for size in (*shape, batch_size)):
            raise NetError(f"{name}: expects a shape of positive whole numbers such as (1, 28, 28), but got {shape!r}")
        self.name, self.shape, self.batch_size = name, tuple(map(int, shape)), int(batch_size)
        self.dtype = None if dtype is None else _input_type(name, dtype)
        fits_an_array(f"the input {name}", (self.batch_size, *self.shape))


def _input_type(name: str, dtype: Any) -> np.dtype:
    try:
        return {"f": FLOAT, "i": INT, "u": INT}[np.dtype(dtype).kind]
    except (TypeError, KeyError):
        raise NetError(f"{name}: dtype expects float or int, but got {dtype!r}") from None


@dataclass(frozen=True, eq=False)
class Use:
    """One call of a layer. It can name only what existed before it, so a graph cannot hold a cycle."""

    layer: Any
    inputs: tuple[Input | Output, ...]
    name: str | None
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True)
class Output:
    use: Use
    index: int
