"""Runs a model on files, and stores what it gives."""

from __future__ import annotations

import csv
import itertools
import logging
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers import interop
from flowlayers.data.names import is_hidden, is_image_name
from flowlayers.errors import DataError, SettingError
from flowlayers.layers import BatchNorm, Reshape, SoftmaxLoss
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.model.preprocessing import prepare_images, prepare_pixels, takes_any_size
from flowlayers.net.recording import nodes_for
from flowlayers.net.scores import pretrained_head, softmax_behind
from flowlayers.onnx_import.layer import class_scores, onnx_layer
from flowlayers.parsers import Image
from flowlayers.tools.normalisation import set_normalisation

BATCH = 64


@dataclass(frozen=True)
class Predictions:
    """`outputs` has a row for each of `names`. A classifier also gives each row's best class and its probability."""

    names: list[str]
    outputs: dict[str, np.ndarray]
    best: list[tuple[str, float]] | None

    def check_rows(self) -> None:
        for key, values in self.outputs.items():
            if len(values) != len(self.names):
                raise DataError(f"{key} has {len(values)} rows for {len(self.names)} inputs; write it to a .npz file")


def open_model(
    path: str,
    inputs: Sequence[str] = (),
    weights: str | None = None,
    mean: str | None = None,
    scale: float | None = None,
    example: Sequence[int] | None = None,
    **hardware: Any,
) -> Model:
    """Loads a model of any format. A net with no input shape takes that of a first .npy input, or `example`."""
    first = next((Path(name) for name in inputs[:1] if name.lower().endswith(".npy") and Path(name).is_file()), None)
    example = example if first is None else _arrays_in(first, "r")[None].shape
    model = interop.load(path, weights or (), example=example, **hardware)
    set_normalisation(model, mean, scale)
    if not {"*", *model.net.inputs}.isdisjoint((model.preprocessing or {}).get("mapped", ())):
        logging.getLogger("flowlayers").warning(
            "the model's test data went through a Map, which is not repeated here; if that changed the net's inputs or "
            "labels, these results are off"
        )
    return model


def predict_files(model: Model, paths: Sequence[str]) -> Predictions:
    """Takes image files, folders of them, .npy arrays, and for a net of several inputs .npz files.

    Images and uint8 arrays are pixels, and get the model's preprocessing. Other arrays go into the net as they are.
    """
    names: list[str] = []
    parts = []
    for labels, batch in _batches(model, paths):
        names += labels
        parts.append(model.predict(batch, batch_size=max(len(labels), 1) if _mixes_records(model.net) else BATCH))
    for key in parts[0]:
        if len(shapes := {part[key].shape[1:] for part in parts}) > 1:
            raise DataError(f"the inputs give {key} in several shapes, {sorted(shapes)}; predict them apart")
    outputs = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    return Predictions(names, outputs, _best_classes(model, outputs))


def check_destination(path: Path) -> None:
    if path.suffix not in (".npz", ".csv"):
        raise SettingError(f"{path}: the output must end in .npz or .csv")
    if not path.parent.is_dir():
        raise SettingError(f"{path}: the folder {path.parent} does not exist")


def write_predictions(path: Path, predictions: Predictions) -> None:
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take an output that is named "file".
            for key, values in predictions.outputs.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)
        return
    predictions.check_rows()
    flat = {key: values.reshape(len(predictions.names), -1) for key, values in predictions.outputs.items()}
    columns = [f"{key}[{index}]" for key, values in flat.items() for index in range(values.shape[1])]
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escaped, ["input", *(["class", "probability"] if predictions.best else []), *columns]))
        for row, name in enumerate(predictions.names):
            best = [_escaped(predictions.best[row][0]), f"{predictions.best[row][1]:.6g}"] if predictions.best else []
            writer.writerow([_escaped(name), *best, *(value for values in flat.values() for value in values[row])])


def _escaped(cell: str) -> str:
    """Quotes a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


def _mixes_records(net: Net) -> bool:
    """Returns whether a record's result depends on the rest of its batch, so that an array must not be split."""
    shapes = net.shapes()
    return _fixes_batch_size(net) or any(
        getattr(node.layer, "axis", None) in (0, -len(shapes[node.inputs[0]]))
        or (isinstance(node.layer, BatchNorm) and node.layer.running is False)
        for node in nodes_for(net, "test", net.predictions)
    )


def _fixes_batch_size(net: Net) -> bool:
    """Whether a Reshape spells out the length of the batch, as converters to Caffe often write it."""
    if onnx := onnx_layer(net):
        return (onnx.fixed_batch_size or 1) > 1
    layers = (node.layer for node in nodes_for(net, "test", net.predictions))
    return any(isinstance(layer, Reshape) and next(iter(layer.sizes), 1) > 0 for layer in layers)


def _batches(model: Model, paths: Sequence[str]) -> Iterator[tuple[list[str], Mapping[str, Any]]]:
    images: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise DataError(f"{path} does not exist")
        if path.suffix.lower() in (".npy", ".npz"):
            yield from _image_batches(model, images)
            images = []
            yield _array_batch(model, path)
        else:
            images += _images_in(path) if path.is_dir() else [path]
    yield from _image_batches(model, images)


def _images_in(folder: Path) -> list[Path]:
    visible = (path for path in folder.rglob("*") if not any(map(is_hidden, path.relative_to(folder).parts)))
    found = sorted(path for path in visible if is_image_name(path.name) and path.is_file())
    if not found:
        raise DataError(f"{folder} holds no images")
    return found


def _image_batches(model: Model, images: list[Path]) -> Iterator[tuple[list[str], Mapping[str, Any]]]:
    if not images:
        return
    field = _only_input(model)
    net, preprocessing = model.net, model.preprocessing
    count = net.inputs[field].batch_size if _fixes_batch_size(net) else BATCH
    sizes = _size_of if takes_any_size(net, preprocessing, field) else lambda path: None
    for size, alike in itertools.groupby(images, sizes):
        while some := list(itertools.islice(alike, count)):
            yield list(map(str, some)), {field: prepare_images(net, preprocessing, field, some, size)}


def _size_of(path: Path) -> tuple[int, ...]:
    try:
        return Image(color="grey", dtype="uint8").apply(path.read_bytes()).shape[1:]
    except DataError as error:
        raise DataError(f"{path}: {error}") from error


def _arrays_in(path: Path, mapping: Any = None) -> dict[str | None, np.ndarray]:
    try:
        loaded = np.load(path, mapping)
        return dict(loaded) if isinstance(loaded, Mapping) else {None: loaded}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be read as NumPy arrays: {error}") from error


def _array_batch(model: Model, path: Path) -> tuple[list[str], Mapping[str, Any]]:
    batch = {}
    for key, array in _arrays_in(path).items():
        name = key or _only_input(model)
        if name in model.net.inputs:
            shape = model.net.inputs[name].shape
            if array.shape in (shape, shape[1:]) and array.ndim and (array.shape == shape or shape[0] == 1):
                array = array.reshape(1, *shape)
            if len(shape) == 3 and array.dtype == np.uint8 and array.ndim:
                # Three axes are grey images, unless they look like one colour image, which is refused as (H, W, C).
                is_one = array.ndim == 3 and (len(array) == shape[0] == 3 or array.shape[2] <= 4 < min(shape[1:]))
                array = prepare_pixels(model.net, model.preprocessing, name, array[None] if is_one else array)
            batch[name] = array[:, None] if len(shape) == 3 and array.ndim == 3 else array
    count = next((len(array) for array in batch.values() if array.ndim), 0)
    return [f"{path}[{row}]" for row in range(count)], batch


def _only_input(model: Model) -> str:
    fields = model.prediction_inputs
    if len(fields) > 1:
        raise DataError(f"the net takes {', '.join(fields)}; give a .npz file with an array for each")
    return fields[0]


def _best_classes(model: Model, outputs: Mapping[str, np.ndarray]) -> list[tuple[str, float]] | None:
    """Returns each row's best class and its probability, from the last output that has one score a class."""
    probabilities, names = _probabilities(model, outputs), dict(enumerate(model.classes or ()))
    if probabilities is None:
        return None
    return [(str(names.get(int(row.argmax()), row.argmax())), float(row.max())) for row in probabilities]


def _probabilities(model: Model, outputs: Mapping[str, np.ndarray]) -> np.ndarray | None:
    net, shapes = model.net, model.net.shapes()
    if (head := pretrained_head(net)) and outputs[head.name].ndim == 2 and outputs[head.name].shape[1] > 1:
        return _softmax(outputs[head.name])
    for name, logits in reversed(class_scores(net).items()):
        # With neither a Softmax nor the names of classes, the rows might as well be embeddings.
        if name in outputs and (name != logits or shapes[logits][1] == len(model.classes or ())):
            rows = outputs[name].reshape(-1, shapes[logits][1])
            return _softmax(rows) if name == logits else rows
    for node in reversed(net.nodes):
        is_loss = isinstance(node.layer, SoftmaxLoss)
        key = node.inputs[0] if is_loss else next((name for name in node.outputs if name in outputs), None)
        if key is None or key not in outputs or not (source := node if is_loss else softmax_behind(net, key)):
            continue
        scores = shapes[source.inputs[0]]
        axis = getattr(source.layer, "axis", 1) % len(scores)
        if axis == 0 or math.prod(outputs[key].shape[1:]) != scores[axis]:
            continue
        rows = outputs[key].reshape(-1, scores[axis])
        return _softmax(rows) if is_loss else rows
    return None


def _softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64)
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
