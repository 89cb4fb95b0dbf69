"""What a stream hands out."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from flowlayers.errors import DataError
from flowlayers.stream.fields import Fields


class _MissingFieldError(DataError, KeyError):
    """A `KeyError` too, as a mapping's must be."""

    __str__ = DataError.__str__  # KeyError's would put the message in quotes


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Mapping[str, np.ndarray]):
    """Arrays by field name, each with one row a record. They stay valid for as long as anyone holds them.

    `step` counts batches from 0 within `epoch`, and `records` holds each row's index in the source.
    """

    _fields: Mapping[str, np.ndarray]
    epoch: int
    step: int
    records: np.ndarray
    _describe: Callable[[int], str]

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._fields:
            start = f" that starts with {self.describe(0)}" if len(self.records) else ""
            raise _MissingFieldError(
                f"the batch{start} has no field {name!r}; its fields are {list(self._fields)}. If only some records "
                f"have it, use batch.get({name!r}), or give the others a value with a Map"
            )
        return self._fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        # Reading a field through `Fields` checks its dtype, and printing a batch must not raise.
        arrays = self._fields.arrays if isinstance(self._fields, Fields) else self._fields
        fields = ", ".join(f"{name}: {array.dtype} {tuple(array.shape)}" for name, array in arrays.items())
        return f"<Batch {self.step} of epoch {self.epoch}: {fields}>"

    def describe(self, row: int) -> str:
        """The source and key of the record in `row`, for messages."""
        return self._describe(int(self.records[row]))
