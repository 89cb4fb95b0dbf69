"""Looks through a run's data with its trained model, for labels that may be wrong and for test images that leak."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from flowlayers.data.source import Source, evenly_spaced
from flowlayers.files import write_bytes
from flowlayers.model.masks import best_labels
from flowlayers.model.model import Model
from flowlayers.model.previews import as_pixels, overlays, thumbnail
from flowlayers.model.reviews.multilabel import names_of
from flowlayers.model.reviews.regression import text_of
from flowlayers.model.task import Task, task_of
from flowlayers.stream import Batch, Stream
from flowlayers.tools.finetune.duplicates import SKETCH_SIDE, near_duplicates
from flowlayers.tools.finetune.feature_cache import features_of
from flowlayers.tools.finetune.wrong_labels import suspect_labels
from flowlayers.training.run_folder import AUDIT_FILE, AUDIT_VERSION

MOST_RECORDS = 30_000
"""Of a larger part, this many evenly spaced records are looked at."""
_MOST_SHOWN, _MOST_MASKS_SHOWN, _MOST_LISTED = 24, 12, 1000


@dataclass(frozen=True)
class _Seen:
    """What the model makes of one record. For a segmenter, `target` is the share of its pixels that it gets wrong."""

    phase: str
    index: int
    features: np.ndarray
    sketch: np.ndarray
    target: np.ndarray


def write_audit(
    folder: Path, model: Model, streams: Mapping[str, Stream], is_frozen: bool, workers: int | None, quiet: bool
) -> str:
    """Writes audit.json for the evaluation `streams` of each phase, "train" among them. Returns a summary."""
    task = task_of(model.net)
    assert task is not None
    audit = _Audit(model, task, streams)
    total = sum(min(len(stream.source), MOST_RECORDS) for stream in streams.values())
    looking = (each for phase in streams for each in audit.look_at(phase, is_frozen, workers))
    seen = list(tqdm(looking, "auditing the data", total, unit=" records", disable=quiet or None, leave=False))
    seen.sort(key=lambda each: (list(streams).index(each.phase), each.index))
    found = {
        "version": AUDIT_VERSION,
        "task": task.kind,
        "records": {phase: [sum(each.phase == phase for each in seen), len(s.source)] for phase, s in streams.items()},
        "wrong_labels": audit.wrong_labels(seen),
        "duplicates": (pairs := audit.duplicates(seen)),
    }
    write_bytes(
        folder / AUDIT_FILE, json.dumps(found | {"duplicates": pairs[:_MOST_LISTED], "leaks": len(pairs)}).encode()
    )
    leaks = (
        f"{len(pairs):,} held-out record(s) nearly repeat a training record; the report shows these, and"
        if pairs
        else "the report shows"
    )
    return f"audit: {leaks} the labels that are likeliest to be wrong"


class _Audit:
    def __init__(self, model: Model, task: Task, streams: Mapping[str, Stream]) -> None:
        self._model, self._task, self._streams = model, task, streams
        self._classes = list(model.classes or ())

    def look_at(self, phase: str, is_frozen: bool, workers: int | None) -> Iterator[_Seen]:
        indices = np.array(evenly_spaced(len(self._streams[phase].source), MOST_RECORDS))
        with self._stream_of(phase, indices).epoch(0, workers=workers) as batches:
            if is_frozen and self._task.kind != "segmentation":  # The features are in the cache.
                rows = ((batch, row) for batch in batches for row in range(len(batch.records)))
                images = ((place, place[0]["image"][place[1]]) for place in rows)
                found = ((*place, values) for place, values in features_of(self._model, ["features"], images))
            else:
                found = (each for batch in batches for each in self._run(batch))
            for batch, row, values in found:
                target = np.array(batch[self._task.target][row])
                if self._task.kind == "segmentation":
                    wrong = best_labels(values["scores"], target.shape) != target
                    target = np.array(wrong[target >= 0].sum() / max((target >= 0).sum(), 1))
                yield _Seen(
                    phase,
                    int(indices[batch.records[row]]),
                    values["features"].flatten(),
                    self._sketch(batch, row),
                    target,
                )

    def wrong_labels(self, seen: list[_Seen]) -> list[dict[str, Any]]:
        targets, kind = np.stack([each.target for each in seen]), self._task.kind
        if kind == "segmentation":
            worst = np.argsort(-targets, kind="stable")[:_MOST_MASKS_SHOWN]
            return [self._mask_entry(seen[k]) for k in worst if targets[k] > 0]
        if kind == "classification":
            targets = targets if self._task.is_soft else targets[:, None] == np.arange(self._task.count)
        order, guesses = suspect_labels(kind, np.stack([each.features for each in seen]), targets.astype(np.float32))
        return [
            self._entry(seen[k], True) | {"label": self._text(targets[k]), "guess": self._text(guesses[k])}
            for k in order[:_MOST_SHOWN]
        ]

    def duplicates(self, seen: list[_Seen]) -> list[dict[str, Any]]:
        train, held_out = ([each for each in seen if (each.phase == "train") == side] for side in (True, False))
        if not (train and held_out):
            return []
        sides = (
            (np.stack([x.features for x in side]), np.stack([x.sketch for x in side])) for side in (train, held_out)
        )
        return [
            {
                "likeness": likeness,
                "records": [self._entry(x, number < _MOST_SHOWN) for x in (held_out[own], train[twin])],
            }
            for number, (own, twin, likeness) in enumerate(near_duplicates(*sides))
        ]

    def _stream_of(self, phase: str, indices: np.ndarray) -> Stream:
        stream = self._streams[phase]
        assert isinstance(stream.source, Source)
        return Stream(stream.source.subset(indices), stream.parsers).for_evaluation()

    def _batch_of(self, seen: _Seen) -> Batch:
        with self._stream_of(seen.phase, np.array([seen.index])).epoch(0, workers=1) as batches:
            return next(batches)

    def _run(self, batch: Batch) -> Iterator[tuple[Batch, int, dict[str, np.ndarray]]]:
        """Runs the validation phase, which has no mirrored view. A short batch is filled up, to spare a plan."""
        count, size = len(batch.records), self._streams["train"].batch_size
        if count:
            rows = slice(None) if count == size else np.arange(size) % count
            filled = {name: batch[name][rows] for name in ("image", self._task.target)}
            found = self._model.forward(filled, phase="validation", outputs=("features", "scores"))
            yield from (
                (batch, row, {name: found[name][row] for name in ("features", "scores")}) for row in range(count)
            )

    def _pixels(self, image: np.ndarray) -> np.ndarray:
        return as_pixels(image, self._model.preprocessing["fields"]["image"])

    def _sketch(self, batch: Batch, row: int) -> np.ndarray:
        image = np.ascontiguousarray(batch["image"][row].transpose(1, 2, 0))
        return cv2.resize(image, (SKETCH_SIDE, SKETCH_SIDE), interpolation=cv2.INTER_AREA).astype(np.float16)

    def _entry(self, seen: _Seen, with_picture: bool) -> dict[str, Any]:
        picture = thumbnail(self._pixels(self._batch_of(seen)["image"][0])) if with_picture else None
        return {
            "record": self._streams[seen.phase].source.describe(seen.index),
            "phase": seen.phase,
            "picture": picture,
        }

    def _mask_entry(self, seen: _Seen) -> dict[str, Any]:
        batch, _, values = next(self._run(self._batch_of(seen)))
        mask = batch["mask"][0]
        pictures = overlays(self._pixels(batch["image"][0]), mask, best_labels(values["scores"], mask.shape))
        return self._entry(seen, False) | {"loss": float(seen.target), "pictures": pictures}

    def _text(self, row: np.ndarray) -> str:
        if self._task.kind == "regression":
            return text_of(row)
        return (
            self._classes[int(row.argmax())]
            if self._task.kind == "classification"
            else names_of(self._classes, row > 0.5)
        )
