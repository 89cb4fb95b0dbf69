"""Converts between the values in mask files and the labels that a segmenter learns."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import PIL.Image

from flowlayers.errors import DataError, ModelFileError
from flowlayers.parsers.annotations import read_pixels
from flowlayers.parsers.augmentation import resample_nearest
from flowlayers.parsers.image import Image
from flowlayers.stream.interfaces import Context, Parser, Transform
from flowlayers.stream.rows import Rows

IGNORED = -1
"""The label of a pixel that does not count."""
MOST_VALUE = 65_535


@dataclass(frozen=True)
class MaskValues:
    """Label k is stored as `values[k]`, and a pixel that does not count as `ignore`.

    With a `threshold`, the masks have two classes and blurred edges, and a value of at least that is the second class.
    `palette` has the red, green and blue of each value in turn, if the files have one.
    """

    values: tuple[int, ...]
    ignore: int | None = None
    threshold: int | None = None
    palette: tuple[int, ...] | None = None

    @staticmethod
    def of(preprocessing: Any) -> MaskValues | None:
        """Returns those that a model's preprocessing records, if any."""
        if (stored := (preprocessing or {}).get("masks")) is None:
            return None
        try:
            palette = stored["palette"] and tuple(bytes(stored["palette"]))
            return MaskValues(tuple(map(int, stored["values"])), stored["ignore"], stored["threshold"], palette)
        except (LookupError, TypeError, ValueError) as error:
            raise ModelFileError(f"the model's description of its masks is damaged ({error!r})") from error

    def to_json(self) -> Mapping[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    def labels(self, stored: np.ndarray) -> np.ndarray:
        """Returns the label of each pixel. `IGNORED`, which fills a mask where a crop has no picture, is kept."""
        unknown = IGNORED - 1
        table = np.full(MOST_VALUE + 3, unknown, np.int32)
        if self.threshold is None:
            table[list(self.values)] = np.arange(len(self.values))
        else:
            table[: MOST_VALUE + 1] = np.arange(MOST_VALUE + 1) >= self.threshold
        table[IGNORED] = IGNORED
        labels = table[np.clip(stored.astype(np.int64), unknown, MOST_VALUE + 1)]
        if self.ignore is not None:
            labels[stored == self.ignore] = IGNORED
        if (odd := stored[labels == unknown]).size:
            known = ", ".join(map(str, self.values[:20])) + (", ..." if len(self.values) > 20 else "")
            raise DataError(f"has the value {int(odd[0])}, but the classes have the values {known}")
        return labels

    def png(self, labels: np.ndarray) -> bytes:
        """Returns a file of the kind that the masks were: with their values, and with their palette."""
        picture = PIL.Image.fromarray(np.array(self.values, np.min_scalar_type(max(self.values)))[labels])
        if self.palette and picture.mode == "L":
            picture.putpalette(self.palette)
        picture.save(file := io.BytesIO(), "png", bits=8)
        return file.getvalue()


def read_mask(value: Any) -> np.ndarray:
    """Returns the (H, W) values of a mask that is a file's bytes or an array."""
    return read_pixels(value, True, Image.max_pixels)[..., 0]


@dataclass(frozen=True)
class MaskLabels(Parser):
    """Reads masks from `field`, stretches them to `size`, and writes their labels to `to` as int32 (N, H, W)."""

    values: MaskValues
    size: tuple[int, int]
    field: str
    to: str

    def _parse(self, rows: Rows, context: Context) -> None:
        column, out = rows.column(self.field), np.zeros((rows.count, *self.size), np.int32)
        for row in (row for row in range(rows.count) if row not in rows.bad):
            try:
                mask = read_mask(column[row])
                out[row] = self.values.labels(mask if mask.shape == self.size else resample_nearest(mask, self.size))
            except DataError as error:
                rows.bad[row] = f"its {self.field!r} {error}"
        rows.fields[self.to] = out

    def __transform__(self) -> Transform:
        signature = [self.values.to_json(), self.size, self.field, self.to]
        return Transform(self._parse, lambda: signature, {self.to: self.field})
