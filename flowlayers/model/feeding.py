"""Checks a batch against a net before any of it reaches a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.errors import DataError, NetError
from flowlayers.net.plan import Plan
from flowlayers.net.topology import Topology
from flowlayers.stream import Batch
from flowlayers.tensor.shapes import INT


def arrays_for(
    net: Topology, batch: Mapping[str, Any], names: Sequence[str], may_be_empty: bool = False
) -> dict[str, np.ndarray]:
    if not isinstance(batch, Mapping):
        raise NetError(f"expects a batch by field, such as {{{names[0]!r}: array}}, but got a {type(batch).__name__}")
    arrays = {}
    for name in names:
        if name not in batch:
            raise NetError(f"{name}: the net needs this field, but the batch has {', '.join(batch) or 'none'}")
        array = arrays[name] = np.asarray(batch[name])
        declared = net.inputs[name].shape
        if array.dtype.kind not in "fiub":
            raise NetError(f"{name}: expects numbers, but the batch has {array.dtype}; is a parser missing?")
        if array.ndim != len(declared) + 1 or 0 in (array.shape[1:] if may_be_empty else array.shape):
            raise NetError(
                f"{name}: expects ({', '.join(['N', *map(str, declared)])}), but the batch has {array.shape}"
            )
    return arrays


def check_labels(plan: Plan, arrays: Mapping[str, np.ndarray], batch: Mapping[str, Any]) -> None:
    for layer, field, classes, ignored in plan.classifiers:
        labels = arrays[field]
        bad = ~((labels >= 0) & (labels < classes))
        if labels.dtype.kind == "f":
            bad |= labels != np.floor(labels)
        if bad.any() and (bad := bad & (labels != ignored)).any():
            place = tuple(np.argwhere(bad)[0])
            record = batch.describe(int(place[0])) if isinstance(batch, Batch) else f"row {place[0]} of the batch"
            raise DataError(
                f"{layer}: expects labels from 0 to {classes - 1}, but {record} has {labels[place]}; "
                "check the labels and the number of scores"
            )


def check_whole_numbers(plan: Plan, arrays: Mapping[str, np.ndarray]) -> None:
    """For the inputs that were declared with dtype=int."""
    for name, array in arrays.items():
        if plan.store.net.inputs[name].dtype == INT and not np.can_cast(array.dtype, INT):
            bad = ~((array >= -(2**31)) & (array < 2**31) & (array == np.floor(array)))
            if bad.any():
                raise DataError(f"{name}: expects whole numbers of 32 bits, but the batch has {array[bad][0]}")
