"""Reads a whole source and says what is in it."""

import functools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.checks import whole
from flowlayers.data import Folder, Lmdb, Source
from flowlayers.data.source import PLAIN_ORDER, evenly_spaced
from flowlayers.errors import DataError
from flowlayers.parsers import Image, Map
from flowlayers.parsers.decoding import check_file
from flowlayers.stream import Stream
from flowlayers.stream.interfaces import reader_of, transform_of
from flowlayers.stream.rows import Record, class_number
from flowlayers.wire.images import image_format


@dataclass
class Inspection:
    """What a source holds. The counts cover the `read` records that were looked at, less the bad ones."""

    format: str
    records: int
    read: int
    color_order: str | None
    fields: dict[str, Counter[str]] = field(default_factory=dict)
    """For each field, how many records have each type and shape."""
    classes: dict[str, int] = field(default_factory=dict)
    bad_records: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    """Pictures in a folder that are not records, because of their suffix."""


def inspect(source: Source, limit: int | None = None, progress: Callable[[int], object] = lambda n: None) -> Inspection:
    """Decodes every record, or `limit` evenly spaced ones."""
    count = len(source) if limit is None else min(whole("limit", limit, 1), len(source))
    result = Inspection(type(source).__name__, len(source), count, source.color_order, bad_records=list(source.damage))
    result.passed_over = list(reader_of(source).passed_over) if isinstance(source, Folder) else []
    labels: Counter[int] = Counter(dict.fromkeys(range(len(source.classes or ())), 0))
    with (_TryRead(source, count) | Map(functools.partial(_summarise, len(source.classes or ())))).run() as batches:
        for batch in batches:
            for index, summary in zip(batch.records.tolist(), batch["summary"], strict=True):
                if isinstance(summary, str):
                    result.bad_records.append(f"{source.describe(index * len(source) // count)}: {summary}")
                    continue
                kinds, record_labels = summary
                for name, kind in kinds.items():
                    result.fields.setdefault(name, Counter())[kind] += 1
                labels.update(record_labels)
            progress(len(batch.records))
    names = dict(enumerate(source.classes or ()))
    result.classes = {f"{label} {names.get(label, '')}".strip(): labels[label] for label in sorted(labels)}
    return result


def is_job(name: str) -> bool:
    """Whether a name on the command line stands for a job, and not for data."""
    path = Path(name)
    return not path.is_dir() and (name == "finetune" or path.suffix in (".py", ".prototxt", ".conf"))


def samples_of(source: Source) -> Stream:
    """Returns a stream of enough evenly spaced images for a sheet, each at its own size, skipping bad ones."""
    from flowlayers.report.sample_sheet import SAMPLES  # It loads the layers, which reading data does not need.

    settings = PLAIN_ORDER | {"batch_size": 1, "max_bad_records": len(source) + len(source.damage)}
    some = source.subset(evenly_spaced(len(source), SAMPLES), **settings)
    if isinstance(source, Lmdb) and has_unknown_colors(some):
        logging.getLogger("flowlayers").warning(f"{source!r} records no colour order; it is drawn as Caffe's, BGR")
        return some | Image(color="bgr")
    return some | Image()


def has_unknown_colors(source: Source) -> bool:
    """Returns whether the source holds raw colour images without saying if they are RGB or BGR."""
    described = transform_of(Image()).preprocessing(source)["image"]
    return described["channels"] == 3 and described["color"] is None


class _TryRead(Source):
    """Evenly spaced records of a source. A bad record is replaced by its error message, so the stream goes on."""

    def __init__(self, source: Source, count: int) -> None:
        super().__init__(batch_size=32, readers=reader_of(source).threads)
        self._source, self._count = source.with_settings(**PLAIN_ORDER), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Record:
        rows = reader_of(self._source).read(np.array([index * len(self._source) // self._count]))
        return {"attempt": rows.bad.get(0) or rows.record(0)}


def _summarise(classes: int, record: Record) -> Record:
    attempt = record["attempt"]
    if isinstance(attempt, str):
        return {"summary": attempt}
    try:
        kinds = {name: _kind(name, value) for name, value in attempt.items()}
    except DataError as error:
        return {"summary": str(error)}
    label = attempt.get("label")
    if (number := class_number(label)) is not None:
        return {"summary": (kinds, [number])}
    is_row_of_classes = isinstance(label, np.ndarray) and label.shape == (classes,)
    return {"summary": (kinds, [index for index, value in enumerate(label) if value > 0] if is_row_of_classes else [])}


def _kind(name: str, value: Any) -> str:
    if isinstance(value, bytes) and (name == "image" or image_format(value)):
        header = check_file(value, Image.max_pixels)
        bands = "" if header.channels == 3 else f" of {header.channels} bands"
        return f"{header.format} {header.size[0]}x{header.size[1]}{bands}"
    if isinstance(value, np.ndarray) and value.ndim:
        return f"{value.dtype} {'x'.join(map(str, value.shape))}"
    return type(value.item() if isinstance(value, np.generic | np.ndarray) else value).__name__
