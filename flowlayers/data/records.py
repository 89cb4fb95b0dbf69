"""Any sequence of records as a source."""

from collections.abc import Sequence
from typing import Any

from flowlayers.data.source import Source, class_names
from flowlayers.errors import SettingError
from flowlayers.stream.rows import Record


class Records(Source):
    """Wraps anything with `len()` and `[i]`: a list, or a PyTorch Dataset.

    Its items are dicts of fields, or (image, label) pairs. Its `classes`, if it has any, are taken over.
    """

    def __init__(self, records: Any, *, classes: Sequence[str] | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        if not (hasattr(records, "__len__") and hasattr(records, "__getitem__")):
            raise SettingError(f"Records needs len() and [i] to shuffle and resume, and {records!r} lacks them")
        self._records, self._name = records, type(records).__name__
        self._local = type(records) in (list, tuple)  # reading them runs none of the user's code
        self.classes = class_names(getattr(records, "classes", None) if classes is None else classes)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        record = self._records[index]
        return {"image": record[0], "label": record[1]} if isinstance(record, tuple) and len(record) == 2 else record
