"""The arrays of a batch, held to the form that each field had in the run's first batch."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from flowlayers.errors import DataError
from flowlayers.stream.rows import as_objects


class Fields(Mapping[str, np.ndarray]):
    """A field's form is its type: one of numbers, or `object` where records differ in shape.

    `forms` is shared by a run's batches. A form is settled and checked when the field is read. Batches are read in
    order, so the outcome does not depend on the workers; and a field that nobody reads cannot end a run.
    """

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        forms: dict[str, np.dtype],
        records: np.ndarray,
        describe: Callable[[int], str],
    ) -> None:
        self.arrays, self._forms, self._records, self._describe = arrays, forms, records, describe

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.arrays[name]
        if array.dtype.kind in "buifO" and (form := self._forms.setdefault(name, array.dtype)) != array.dtype:
            array = self.arrays[name] = self._converted(name, array, form)
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def _converted(self, name: str, array: np.ndarray, form: np.dtype) -> np.ndarray:
        """`array` in `form`, if that loses nothing."""
        if form.hasobject:
            return as_objects(array)
        if array.dtype.hasobject:
            found = "its records differ in shape or kind, or lack it"
            fix = f"parsers.Array({name!r}, dtype=object), which keeps each record's own array"
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                converted = array.astype(form)
            if np.array_equal(converted, array, equal_nan=True):
                return converted
            found, fix = f"it holds {array.dtype} values that do not fit", f"parsers.Array({name!r}, dtype=...)"
        batch = f"the batch that starts with {self._describe(int(self._records[0]))}" if len(array) else "this batch"
        raise DataError(f"the field {name!r} has been one array of {form}, but in {batch} {found}; add {fix}")
