"""Runs a model on image files, and says what its scores mean: classes, their probabilities, or masks."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.errors import DataError
from flowlayers.layers import BatchNorm, InnerProduct, Reshape, SoftmaxLoss
from flowlayers.model.masks import best_labels
from flowlayers.model.net import Net
from flowlayers.model.preprocessing import prepare_images, takes_any_size
from flowlayers.model.task import kind_of
from flowlayers.net.recording import nodes_for
from flowlayers.net.scores import pretrained_head, softmax_behind
from flowlayers.onnx_import.layer import class_scores, onnx_layer
from flowlayers.parsers import Image
from flowlayers.parsers.decoding import checked_header

BATCH = 64
_MOST_SCORES = 2**26

File = str | os.PathLike[str] | bytes
Outputs = Mapping[str, np.ndarray]


def checked_files(files: Any) -> list[File]:
    """Returns the paths or contents of images as a list. One of them alone stands for a list of one."""
    is_one = isinstance(files, str | os.PathLike | bytes | bytearray | memoryview)
    listed = [files] if is_one or not isinstance(files, Iterable) else list(files)
    if not listed:
        raise DataError("there are no images to predict")
    for number, file in enumerate(listed):
        if not isinstance(file, str | os.PathLike | bytes | bytearray | memoryview):
            raise DataError(
                f"image {number}: expected a path or a file's bytes, but got a {type(file).__name__}; "
                "give arrays to predict"
            )
    return [bytes(file) if isinstance(file, bytearray | memoryview) else file for file in listed]


def image_batches(
    net: Net, preprocessing: Any, field: str, files: Sequence[File]
) -> Iterator[tuple[range, np.ndarray]]:
    """Yields the numbers of some files, and their images as a batch for the input `field`."""
    count = net.inputs[field].batch_size if fixes_batch_size(net) else batch_size_for(net)
    has_own_size = takes_any_size(net, preprocessing, field)
    for size, alike in itertools.groupby(range(len(files)), lambda k: size_of(files, k) if has_own_size else None):
        while some := list(itertools.islice(alike, count)):
            numbers = range(some[0], some[-1] + 1)
            yield numbers, prepare_images(net, preprocessing, field, [files[k] for k in some], size, numbers.start)


def batch_size_for(net: Net) -> int:
    """A segmenter's scores are large, so it gets fewer images at a time."""
    kind, scores = kind_of(net) or (None, "")
    if kind != "segmentation" or mixes_records(net):
        return BATCH
    return int(np.clip(_MOST_SCORES // math.prod(net.shapes()[scores][1:]), 1, BATCH // 4))


def size_of(files: Sequence[File], number: int) -> tuple[int, ...]:
    """Returns the height and width of an image when it is upright."""
    file = files[number]
    try:
        data = file if isinstance(file, bytes) else Path(file).read_bytes()
        return checked_header(data, Image.max_pixels).size
    except (OSError, DataError) as error:
        reason = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
        raise DataError(f"{f'image {number}' if isinstance(file, bytes) else file!s}: {reason}") from error


def only_input(fields: Sequence[str], advice: str) -> str:
    if len(fields) > 1:
        raise DataError(f"the net takes {', '.join(fields)}; {advice}")
    return fields[0]


def joined(parts: Sequence[Outputs]) -> dict[str, np.ndarray]:
    """Concatenates the outputs of several batches."""
    for key in parts[0]:
        if len(shapes := {part[key].shape[1:] for part in parts}) > 1:
            raise DataError(f"the inputs give {key} in several shapes, {sorted(shapes)}; predict them apart")
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def meanings(net: Net, classes: Sequence[str] | None, outputs: Outputs) -> dict[str, Any]:
    """Returns each row's `probabilities`, and in `classes` the name of its class, or a list of those that it has.

    The result is empty for a net that does not give classes to whole records. A class with no name has its number.
    """
    kind, scores = kind_of(net) or (None, "")
    names = dict(enumerate(map(str, classes or ())))

    def name_of(label: int) -> str:
        return names.get(int(label), str(label))

    if kind == "multilabel" and scores in outputs:
        logits = outputs[scores].reshape(len(outputs[scores]), -1).astype(np.float64)
        chosen = [list(map(name_of, np.flatnonzero(row > 0).tolist())) for row in logits]
        return {"probabilities": np.exp(-np.logaddexp(0, -logits)), "classes": chosen}
    found = None if kind == "regression" else _class_probabilities(net, len(names), outputs)
    return {} if found is None else {"probabilities": found, "classes": list(map(name_of, found.argmax(1)))}


def masks_of(net: Net, outputs: Outputs, sizes: Iterable[tuple[int, ...]]) -> list[np.ndarray] | None:
    """Returns the label of each pixel of each image, at the `sizes`, or None if the net is no segmenter."""
    kind, scores = kind_of(net) or (None, "")
    if kind != "segmentation" or scores not in outputs:
        return None
    return [best_labels(own, size) for own, size in zip(outputs[scores], sizes, strict=True)]


def embedding_of(net: Net) -> str | None:
    """Returns the name of the value that stands for a whole image: "features", or what the last dense layer reads."""
    nodes = nodes_for(net, "test", net.predictions)
    if any("features" in node.outputs for node in nodes):
        return "features"
    dense = [node.inputs[0] for node in nodes if isinstance(node.layer, InnerProduct)]
    return dense[-1] if dense and dense[-1] not in net.inputs else None


def mixes_records(net: Net) -> bool:
    """Returns whether a record's result depends on the rest of its batch, so that an array must not be split."""
    shapes = net.shapes()
    return fixes_batch_size(net) or any(
        getattr(node.layer, "axis", None) in (0, -len(shapes[node.inputs[0]]))
        or (isinstance(node.layer, BatchNorm) and node.layer.running is False)
        for node in nodes_for(net, "test", net.predictions)
    )


def fixes_batch_size(net: Net) -> bool:
    """Whether a Reshape spells out the length of the batch, as converters to Caffe often write it."""
    if onnx := onnx_layer(net):
        return (onnx.fixed_batch_size or 1) > 1
    layers = (node.layer for node in nodes_for(net, "test", net.predictions))
    return any(isinstance(layer, Reshape) and next(iter(layer.sizes), 1) > 0 for layer in layers)


def _class_probabilities(net: Net, named: int, outputs: Outputs) -> np.ndarray | None:
    """Returns the probabilities in the last output that has one score a class. The model names `named` classes."""
    shapes = net.shapes()
    if (head := pretrained_head(net)) and head.name in outputs and shapes[head.name][1] > 1:
        return _softmax(outputs[head.name])
    for name, logits in reversed(class_scores(net).items()):
        # With neither a Softmax nor the names of classes, the rows might as well be embeddings.
        if name in outputs and (name != logits or shapes[logits][1] == named):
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
