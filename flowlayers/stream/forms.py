"""Finds out beforehand which form suits a field in all batches, where the source is cheap and safe to sample."""

import functools
from collections.abc import Sequence

import numpy as np

from flowlayers.stream.layers import Reader, Transform
from flowlayers.stream.order import Order
from flowlayers.stream.rows import Column, as_objects, stack

_SAMPLED_RECORDS, _SAMPLED_ROWS = 128, 16


class SampledForms:
    """Stacks columns. Numbers that no parser touches get the form that fits evenly spaced batches of the first epoch.

    Whole batches are sampled, and not single records, so that batches of one, or of records that were sorted by size,
    stay plain arrays. Nothing is sampled if that would run the user's code or reach a server.
    """

    def __init__(self, reader: Reader, transforms: Sequence[Transform], order: Order) -> None:
        self._reader, self._order = reader, order
        self._may_sample = reader.is_local and all(transform.fields for transform in transforms)
        self._written = {name for transform in transforms for name in transform.fields}

    def stack(self, name: str, column: Column) -> np.ndarray:
        """The column of field `name` as one array."""
        array = stack(column)
        if array is column or array.dtype.hasobject or not self._may_sample or name in self._written:
            return array
        form = self._forms.get(name, array.dtype)
        return as_objects(column) if form.hasobject else array.astype(np.result_type(form, array.dtype), copy=False)

    @functools.cached_property
    def _forms(self) -> dict[str, np.dtype]:
        order, forms = self._order, dict[str, np.dtype]()
        count = min(order.steps, _SAMPLED_RECORDS // min(order.settings.batch_size, _SAMPLED_ROWS))
        for step in np.linspace(0, order.steps - 1, count).astype(int).tolist():
            if len(places := order.places(step)[:_SAMPLED_ROWS]) == 0:
                continue
            rows = self._reader.read(order.records(0, places))
            good = [row for row in range(rows.count) if row not in rows.bad]
            for name, column in rows.fields.items() if good else ():
                form = stack([column[row] for row in good]).dtype
                forms[name] = np.result_type(forms.get(name, form), form)
        return forms
