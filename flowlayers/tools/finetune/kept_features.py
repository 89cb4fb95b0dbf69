"""Holds a frozen backbone's values for a whole part of the data, and streams them to the head in place of images."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.arguments import spelled
from flowlayers.cache import cache_path
from flowlayers.data.source import DerivedSource, Source
from flowlayers.errors import DataError
from flowlayers.model.model import Model
from flowlayers.stream import Stream
from flowlayers.stream.interfaces import Context, Parser, Transform
from flowlayers.stream.position import digest, identify
from flowlayers.stream.rows import Rows
from flowlayers.tools.finetune.feature_cache import features_of

MIRRORED = "mirrored "
"""This goes before the name of a value of the mirrored image."""
_MOST_IN_MEMORY = 256 << 20


class KeptFeatures:
    """`values[name][view, record]` is the net's value `name`, where view 1 is the mirror image if there are 2 `views`.

    `targets` has each record's `target` field. `is_good` is false for the bad records that the stream has skipped.
    """

    def __init__(self, model: Model, names: Sequence[str], target: str, stream: Stream, views: int) -> None:
        self._model, self._stream, self.target, self.views = model, stream, target, views
        shapes, count = model.net.shapes(), len(stream.source)
        self.values = {name: _array((views, count, *shapes[name][1:]), np.float32) for name in names}
        self.targets = _array((count, *shapes[target][1:]), np.int32 if len(shapes[target]) != 2 else np.float32)
        self.is_good = np.zeros(count, bool)
        self.identity = digest(identify(stream.source, stream.parsers), views)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.values.values())

    def compute(self, workers: int | None, progress: Callable[[int], object]) -> None:
        for place, found in features_of(self._model, list(self.values), self._images(workers)):
            for name, values in found.items():
                self.values[name][place] = values
            progress(1)

    def standardisation(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the factors and shifts that give the pooled features a mean of 0, and together a variance of 1."""
        good = np.flatnonzero(self.is_good)
        sample = self.values["features"][:, good[:: math.ceil(len(good) / 10_000)]].astype(np.float64)
        sample = sample.reshape(-1, sample.shape[2])
        factor = 1 / (math.sqrt(sample.var(0).mean()) or 1)
        return np.full(sample.shape[1], factor), -factor * sample.mean(0)

    def _images(self, workers: int | None) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
        with self._stream.for_evaluation().epoch(0, workers=workers) as batches:
            for batch in batches:
                self.targets[batch.records], self.is_good[batch.records] = batch[self.target], True
                for record, image in zip(batch.records.tolist(), batch["image"], strict=True):
                    for view in range(self.views):
                        yield (view, record), image[..., ::-1] if view else image


def check_room(size: int) -> None:
    """Raises unless `size` bytes of features fit in memory, or in half of the cache folder's free space."""
    if size > _MOST_IN_MEMORY and size > (free := shutil.disk_usage(_scratch()).free) / 2:
        raise DataError(
            f"the backbone's features would take {size / 1e9:,.1f} GB of the {free / 1e9:,.1f} GB that are free in "
            f"{_scratch()}; set FLOWLAYERS_CACHE, or compute them anew in each epoch with "
            + spelled("cache=False", "--set cache=false")
        )


def _scratch() -> Any:
    (folder := cache_path("features", None).parent).mkdir(parents=True, exist_ok=True)
    return folder


def _array(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A large array lies in a file that has no name, and so is gone when the process ends."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= _MOST_IN_MEMORY:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile(dir=_scratch()) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


class RecordNumbers(DerivedSource):
    """Has the records and the settings of `parent`, but each record holds only its own number."""

    def __init__(self, parent: Source, kept: KeptFeatures) -> None:
        super().__init__(parent)
        self._kept, self._local, self._readers, self.damage = kept, True, 1, ()

    def __len__(self) -> int:
        return len(self.parent)

    def describe(self, index: int) -> str:
        return self.parent.describe(index)

    def fingerprint(self) -> str:
        return self._kept.identity

    def _read(self, indices: np.ndarray) -> Rows:
        bad = dict.fromkeys(np.flatnonzero(~self._kept.is_good[indices]).tolist(), "has no features, as it is bad")
        return Rows(len(indices), {"record": indices}, bad)


class LookUp(Parser):
    """Replaces each record's number by its kept values and its target.

    In `training`, it takes the view of each record at random. Otherwise it gives every view, each under its own names.
    """

    def __init__(self, kept: KeptFeatures, training: bool) -> None:
        self._kept, self._training = kept, training

    def _parse(self, rows: Rows, context: Context) -> None:
        kept, records = self._kept, np.asarray(rows.fields["record"])
        views: Mapping[str, Any] = dict(zip(("", MIRRORED), range(kept.views), strict=False))
        targets = kept.targets[records]
        if self._training:
            views = {"": (context.uniform(1)[:, 0] * kept.views).astype(int)}
            if targets.ndim == 3:  # A mask is mirrored with its image.
                targets = np.where(views[""][:, None, None], targets[..., ::-1], targets)
        rows.fields = {
            prefix + name: x[view, records] for prefix, view in views.items() for name, x in kept.values.items()
        }
        rows.fields[kept.target] = targets

    def __transform__(self) -> Transform:
        return Transform(self._parse, lambda: self._training, {})
