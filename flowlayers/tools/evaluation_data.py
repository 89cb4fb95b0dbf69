"""A data set as the stream that a saved model expects: its preprocessing, its inputs' names, its class numbers."""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.data import Folder, Source, train_test
from flowlayers.data.detect import open_source
from flowlayers.errors import DataError
from flowlayers.layers.loss.classification import Classifier
from flowlayers.net.recording import nodes_for
from flowlayers.parsers import Array, Label, Map, prepare
from flowlayers.stream import Prefetch, Stream
from flowlayers.stream.layers import Context, Parser
from flowlayers.stream.rows import Rows
from flowlayers.tools.inspect import has_unknown_colors
from flowlayers.tools.predict import BATCH
from flowlayers.training.model import Model

_log = logging.getLogger("flowlayers")


def open_test_data(path: str, root: str | None = None) -> Source:
    """The source at `path`, or the test part of a folder of IDX files or of LMDBs."""
    holds_parts = any(any(Path(path).glob(pattern)) for pattern in ("*ubyte", "*ubyte.gz", "*/data.mdb"))
    return train_test(path)[1] if holds_parts and root is None else open_source([path], root)


def stream_for(model: Model, source: Source) -> Stream:
    """Each record once. A model that has no class names takes the source's, where they can be trusted to fit."""
    net, fields = model.net, _fields_for(model, source)
    shapes, nodes = net.shapes(), nodes_for(net, "test", net.outputs)
    scores = {node.inputs[1]: shapes[node.inputs[0]][1] for node in nodes if isinstance(node.layer, Classifier)}
    parsers: list[Parser] = []
    for name, field in fields.items():
        shape = net.inputs[name].shape
        if name in scores and np.prod(shape) == 1:
            numbers = _class_numbers(model, source, scores[name]) if field == "label" else {}
            relabel = functools.partial(_relabelled, numbers, shape)
            parsers += [Label(field, to=name), Map(relabel, per="batch", field=name)]
        elif len(shape) == 3 and (described := (model.preprocessing or {}).get("fields", {}).get(name)) is not None:
            if described.get("color") == "rgb" and not described.get("stored_size") and has_unknown_colors(source):
                _log.warning(f"{source!r} is read as RGB; if it is BGR, as Caffe's are, see pack --source-color")
            parsers.append(
                _Prepared(field, name, model.preprocessing, (shape[0], *(described.get("size") or shape[1:])))
            )
        else:
            if name in model.prediction_inputs:
                _log.warning(f"{name}: the model records no preprocessing, so the values go in as they are stored")
            parsers.append(Array(field, to=name, shape=None if len(shape) == 3 and shape[0] > 1 else shape))
    # A Caffe or SINGA net declares its own batch size, on which some of its layers depend.
    declared = max(each.batch_size for each in net.inputs.values())
    stream = Stream(source.with_settings(batch_size=declared if declared > 1 else BATCH))
    return functools.reduce(operator.or_, parsers, stream) | Prefetch()


def _fields_for(model: Model, source: Source) -> dict[str, str]:
    """The field for each input: that of its name, or else "image" for what the net reads and "label" for its target."""
    if not len(source):
        raise DataError(f"{source!r} holds no records")
    net, stored = model.net, list(source[0])
    read = {name for node in nodes_for(net, "test", net.outputs) for name in node.inputs}
    fields = {name: name for name in net.inputs if name in read}
    for name in [name for name in fields if name not in stored]:
        field = "image" if name in model.prediction_inputs else "label"
        fits = field == "image" or np.size(source[0].get(field, ())) == np.prod(net.inputs[name].shape)
        if field not in stored or field in fields.values() or not fits:
            hint = "; give labelled data, such as a folder for each class" if field not in stored else ""
            raise DataError(f"the net needs {name!r}, but the records of {source!r} have {', '.join(stored)}{hint}")
        fields[name] = field
    return fields


def _class_numbers(model: Model, source: Source, scores: int) -> dict[int, int]:
    """The model's number for each of the source's labels, where they may differ."""
    names = [str(name) for name in source.classes or ()]
    known = [str(name) for name in model.classes or ()]
    if not names or names == known:
        return {}
    if not known and isinstance(source, Folder) and all(name.isdecimal() for name in names):
        return dict(enumerate(map(int, names)))
    if not known:
        if len(names) != scores:
            raise DataError(
                f"the model has no class names, and {source!r} has {len(names)} classes for its {scores} scores; "
                "name each class folder by its label, from 0, or give a list file"
            )
        _log.warning(f"the model has no class names, so its scores are taken to be, in order, {_some(names)}")
        model.classes = names
        return {}
    numbers = {name: number for number, name in enumerate(known)}
    if unknown := [name for name in names if name not in numbers]:
        raise DataError(f"{source!r} has classes that the model lacks: {_some(unknown)}; it knows {_some(known)}")
    return {label: numbers[name] for label, name in enumerate(names)}


def _some(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(map(repr, names[:most])) + f" and {len(names) - most:,} more" * (len(names) > most)


def _relabelled(numbers: Mapping[int, int], shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
    return np.array([numbers.get(label, label) for label in labels.tolist()]).reshape(-1, *shape)


@dataclass(frozen=True)
class _Prepared(Parser):
    """Makes the input `to` from the images in `field`, as `predict` does."""

    field: str
    to: str
    description: Mapping[str, Any]
    shape: tuple[int, ...]

    def parse(self, rows: Rows, context: Context) -> None:
        column = rows.column(self.field)
        try:
            rows.fields[self.to] = self._prepared(column, context)
        except DataError:  # One by one, to name the record.
            rows.fields[self.to] = out = np.zeros((rows.count, *self.shape), np.float32)
            for row in set(range(rows.count)) - rows.bad.keys():
                try:
                    out[row] = self._prepared(column[row : row + 1], context)[0]
                except DataError as error:
                    rows.bad[row] = str(error.__cause__)

    def _prepared(self, images: Any, context: Context) -> np.ndarray:
        # A source that knows its colour order hands on RGB. Any other is taken to be stored as the training data was.
        settings = self.description["fields"][self.to] | ({"raw_order": "rgb"} if context.color_order else {})
        return prepare({**self.description, "fields": {self.to: settings}}, images, self.shape)[self.to]

    def signature(self) -> object:
        return [self.field, self.to, self.description, self.shape]

    def renames(self) -> Mapping[str, str]:
        return {self.to: self.field}
