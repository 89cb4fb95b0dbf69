"""Runs a model on the files and arrays that `flowlayers predict` is given."""

from __future__ import annotations

import itertools
import logging
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers import interop
from flowlayers.data.names import is_hidden, is_image_name
from flowlayers.errors import DataError, SettingError
from flowlayers.model.model import Model
from flowlayers.model.predicting import BATCH, embedding_of, image_batches, joined, meanings, mixes_records, only_input
from flowlayers.model.preprocessing import prepare_pixels
from flowlayers.model.task import Kind, kind_of
from flowlayers.tools.normalisation import set_normalisation

_SEVERAL_INPUTS = "give a .npz file with an array for each"


@dataclass(frozen=True)
class NamedScores:
    """For each input, a value for each of `names`: a class's probability, a number, or a share of the pixels."""

    kind: Kind
    names: list[str]
    values: np.ndarray

    def summary(self, row: int) -> list[str]:
        """Returns what is worth printing: all numbers, but only the classes that the input has."""
        pairs = list(zip(self.names, self.values[row].tolist(), strict=True))
        if self.kind == "regression":
            return [f"{name}\t{value:.6g}" for name, value in pairs]
        least = 0.5 if self.kind == "multilabel" else 0
        return [f"{name}\t{value:.3f}" for name, value in sorted(pairs, key=lambda pair: -pair[1]) if value > least]

    def head(self) -> list[str]:
        return ["classes", *self.names] if self.kind == "multilabel" else self.names

    def cells(self, row: int) -> list[Any]:
        chosen = "|".join(name for name, value in zip(self.names, self.values[row], strict=True) if value > 0.5)
        return [*([chosen] if self.kind == "multilabel" else []), *self.values[row].astype(np.float32)]


@dataclass(frozen=True)
class Predictions:
    """`outputs` has a row for each of `names`, and `embedding` is the key of that output if it was asked for.

    A classifier also gives each row's `best` class and its probability. A model of another task that names its classes
    or its numbers gives a `table`.
    """

    names: list[str]
    outputs: dict[str, np.ndarray]
    best: list[tuple[str, float]] | None
    table: NamedScores | None = None
    embedding: str | None = None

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


def predict_files(model: Model, paths: Sequence[str], embeddings: bool = False, keep_maps: bool = True) -> Predictions:
    """Takes image files, folders of them, .npy arrays, and for a net of several inputs .npz files.

    Images and uint8 arrays are pixels, and get the model's preprocessing. Other arrays go into the net as they are.
    Without `keep_maps`, a segmenter that names its classes gives only their shares, which take far less memory.
    """
    embedding = embedding_of(model.net) if embeddings else None
    if embeddings and embedding is None:
        raise SettingError("the net has no value named features, and no dense layer whose input could serve as one")
    kind, scores = kind_of(model.net) or (None, "")
    classes = list(map(str, model.classes or ()))
    is_named = kind not in (None, "classification") and model.net.shapes()[scores][1] == len(classes)
    names, parts, shares = list[str](), [], []
    for own, outputs in predicted_batches(model, paths, [*model.net.predictions, embedding] if embedding else None):
        names += own
        if is_named and kind == "segmentation":
            maps = outputs[scores] if keep_maps else outputs.pop(scores)
            shares += [np.bincount(labels.ravel(), minlength=len(classes)) / labels.size for labels in maps.argmax(1)]
        parts.append({key: x.reshape(len(x), -1) if key == embedding else x for key, x in outputs.items()})
    found = joined(parts)
    meaning = meanings(model.net, classes, found)
    if kind and is_named:
        values = np.array(shares) if shares else meaning.get("probabilities", found[scores].reshape(len(names), -1))
        return Predictions(names, found, None, NamedScores(kind, classes, values), embedding)
    if not meaning or kind == "multilabel":
        return Predictions(names, found, None, None, embedding)
    best = list(zip(meaning["classes"], meaning["probabilities"].max(1).tolist(), strict=True))
    return Predictions(names, found, best, None, embedding)


def predicted_batches(
    model: Model, paths: Sequence[str], outputs: Sequence[str] | None
) -> Iterator[tuple[list[str], dict[str, np.ndarray]]]:
    """Yields the names of some inputs, and the net's `outputs` for them."""
    for is_array, group in itertools.groupby(files_in(paths), lambda path: path.suffix.lower() in (".npy", ".npz")):
        some = list(group)
        batches = (_array_batch(model, path) for path in some) if is_array else _image_batches(model, some)
        for names, batch in batches:
            size = max(len(names), 1) if mixes_records(model.net) else BATCH
            yield names, model.predict(batch, outputs=outputs, batch_size=size)


def files_in(paths: Sequence[str]) -> list[Path]:
    """Returns the paths, with each folder replaced by its images."""
    if absent := [path for path in paths if not Path(path).exists()]:
        raise DataError(f"{Path(absent[0])} does not exist")
    return [file for path in map(Path, paths) for file in (_images_in(path) if path.is_dir() else [path])]


def _images_in(folder: Path) -> list[Path]:
    visible = (path for path in folder.rglob("*") if not any(map(is_hidden, path.relative_to(folder).parts)))
    found = sorted(path for path in visible if is_image_name(path.name) and path.is_file())
    if not found:
        raise DataError(f"{folder} holds no images")
    return found


def _image_batches(model: Model, images: list[Path]) -> Iterator[tuple[list[str], Mapping[str, Any]]]:
    field = only_input(model.prediction_inputs, _SEVERAL_INPUTS)
    for numbers, batch in image_batches(model.net, model.preprocessing, field, images):
        yield [str(images[number]) for number in numbers], {field: batch}


def _arrays_in(path: Path, mapping: Any = None) -> dict[str | None, np.ndarray]:
    try:
        loaded = np.load(path, mapping)
        return dict(loaded) if isinstance(loaded, Mapping) else {None: loaded}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be read as NumPy arrays: {error}") from error


def _array_batch(model: Model, path: Path) -> tuple[list[str], Mapping[str, Any]]:
    batch = {}
    for key, array in _arrays_in(path).items():
        name = key or only_input(model.prediction_inputs, _SEVERAL_INPUTS)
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
