"""Gives a review the pictures and the masks of a batch's records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlayers.data.source import Source
from flowlayers.errors import DataError
from flowlayers.model.model import Fields
from flowlayers.model.previews import as_pixels
from flowlayers.parsers.mask_labels import MaskValues, read_mask
from flowlayers.parsers.prepare import preparer
from flowlayers.stream import Batch


class Records:
    """Takes them from the batch: the pictures from its field `image`, which got the preprocessing `settings`."""

    def __init__(self, image: str | None, settings: Mapping[str, Any] | None) -> None:
        self._image, self._settings = image, settings

    def name(self, batch: Fields, row: int) -> str:
        return batch.describe(row) if isinstance(batch, Batch) else f"row {row} of a batch"

    def pixels(self, batch: Fields, row: int) -> np.ndarray | None:
        """Returns the (H, W, 3) pixels that the net saw, or None if it reads no image."""
        return None if self._image is None else as_pixels(np.asarray(batch[self._image])[row], self._settings)

    def mask(self, batch: Fields, row: int) -> np.ndarray | None:
        """Returns the (H, W) labels at the size at which they are stored, or None if the batch's are all there is."""
        return None


class StoredRecords(Records):
    """Reads them again from `source`. A batch of kept features has no pictures, and any batch has resized masks."""

    def __init__(self, source: Source, preprocessing: Any, shape: tuple[int, ...], mask_field: str | None) -> None:
        super().__init__("image", preprocessing["fields"]["image"])
        self._source, self._prepare = source, preparer(preprocessing, "image", shape)
        self._mask_field, self._mask_values = mask_field, MaskValues.of(preprocessing)

    def pixels(self, batch: Fields, row: int) -> np.ndarray | None:
        if "image" in batch:
            return super().pixels(batch, row)
        return as_pixels(self._prepare(self._stored(batch, row)["image"]), self._settings)

    def mask(self, batch: Fields, row: int) -> np.ndarray | None:
        if self._mask_field is None or self._mask_values is None:
            return None
        try:
            return self._mask_values.labels(read_mask(self._stored(batch, row)[self._mask_field]))
        except DataError as error:
            raise DataError(f"{self.name(batch, row)}: its mask {error}") from error

    def _stored(self, batch: Fields, row: int) -> Mapping[str, Any]:
        assert isinstance(batch, Batch)
        return self._source[int(batch.records[row])]
