"""Measures a saved model on a data set, which it first fits to the model's preprocessing, inputs and labels."""

from __future__ import annotations

import functools
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.data import Folder, Source, train_test
from flowlayers.data.detect import open_source
from flowlayers.data.image_folder import without_order_warning
from flowlayers.data.names import some_of
from flowlayers.data.relabelling import relabelled
from flowlayers.data.train_test import held_out_part, image_parts, is_packed
from flowlayers.errors import DataError, NetError
from flowlayers.layers.classification import Classifier
from flowlayers.layers.loss import Loss
from flowlayers.model.description import describe, rebuild
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.model.preprocessing import image_shape, is_channels_last
from flowlayers.model.previews import is_image_shape
from flowlayers.model.review import Review
from flowlayers.model.training_model import TrainingModel
from flowlayers.net.algorithms import ContrastiveDivergence
from flowlayers.net.recording import nodes_for
from flowlayers.net.scores import pretrained_head, softmax_behind
from flowlayers.onnx_import.layer import class_scores, onnx_layer
from flowlayers.parsers import Array, Label, Map
from flowlayers.parsers.prepare import preparer
from flowlayers.report.confusion import ClassMetrics, class_metrics
from flowlayers.report.run import algorithm_for
from flowlayers.stream import Batch, Prefetch, Stream
from flowlayers.stream.interfaces import Parser
from flowlayers.stream.rows import Record
from flowlayers.stream.stream import PREPROCESSING_VERSION
from flowlayers.tools.inspect import has_unknown_colors
from flowlayers.tools.predict import BATCH

_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Evaluation:
    """`classes` and `confusion`, a list of [label, guess, count], are empty unless each record has one class."""

    records: int
    metrics: dict[str, float]
    classes: list[ClassMetrics]
    confusion: list[list[int]]

    def to_json(self) -> dict[str, Any]:
        classes = [asdict(each) for each in self.classes]
        return {"records": self.records, **self.metrics, "classes": classes, "confusion": self.confusion}


def evaluate(
    model: Model, source: Source, workers: int | None = None, progress: Callable[[int], object] = lambda n: None
) -> Evaluation:
    """Computes the metrics of the test phase, as a job would log them, using the model's own preprocessing."""

    def counted(batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            progress(len(batch.records))

    model = _with_metrics(model)
    stream = stream_for(model, source)
    review = Review.of(model, "test")
    view = TrainingModel.view(model)
    with view.device_stream(stream).epoch(0, workers=workers) as batches:
        metrics = view.evaluate_and_review(counted(batches), "test", review)
    found = review.to_json() if review else {"classes": [], "confusion": []}
    return Evaluation(len(source), metrics, class_metrics(found), found["confusion"])


def _with_metrics(model: Model) -> Model:
    """Returns the model, or if it has no metrics a copy with a loss: an RBM's reconstruction error or a SoftmaxLoss."""
    net, algorithm = model.net, algorithm_for(model.net)
    if any(isinstance(node.layer, Loss | Classifier) for node in nodes_for(net, "test", net.outputs)):
        return model
    net = net if isinstance(algorithm, ContrastiveDivergence) else _with_loss(net)
    twin = Model(net, device=model.device, algorithm=algorithm)
    twin.load_weights(model.parameters)
    twin.preprocessing, twin.classes = model.preprocessing, model.classes
    return twin


def _with_loss(net: Net) -> Net:
    """Returns a copy of the net with a SoftmaxLoss on its logits: those of a last Softmax, a head or an ONNX graph."""
    shapes, description = net.shapes(), describe(net)
    ends = [node for name in net.outputs if (node := softmax_behind(net, name))]
    logits = [node.inputs[0] for node in ends if math.prod(shapes[node.name][2:]) == 1]
    if head := pretrained_head(net):
        logits.append(head.name)
    if not (logits := logits or list(class_scores(net).values())[:1]):
        raise NetError("the net has no loss, no accuracy and no final Softmax over classes to measure; use predict")
    label, loss = (f"{name}_" if name in shapes else name for name in ("label", "loss"))
    description["inputs"].append({"name": label, "shape": [], "batch_size": shapes[logits[-1]][0]})
    layer = {"type": "SoftmaxLoss", "settings": {}, "parameters": {}}
    description["nodes"].append({"name": loss, "inputs": [logits[-1], label], **layer})
    description["outputs"].append(loss)
    return rebuild(description)


def open_test_data(path: str, root: str | None = None) -> Source:
    """Opens the source at `path`, or the test part of a folder that holds several parts."""
    folder = Path(path).expanduser()
    if is_packed(folder) and root is None:
        return train_test(path)[1]
    if parts := image_parts(folder):
        path = str(held_out_part(parts, ("test", "val")))
    with without_order_warning():
        return open_source([path], root)


def example_of(source: Source) -> tuple[int, ...] | None:
    """Returns the shape of a batch of the source's raw images, for a foreign net that declares no input shape."""
    image = _first(source).get("image")
    return (1,) * (4 - image.ndim) + image.shape if isinstance(image, np.ndarray) else None


def stream_for(model: Model, source: Source) -> Stream:
    """Returns a stream of each record once. A model with no class names is given the source's, if they fit."""
    classes = len(source.classes or ())
    if classes > 1 and np.shape(_first(source).get("label", 0)) == (classes,):  # a label has a value for each class
        source = relabelled(source, model.classes)
    fields = _fields_for(model, source)
    parsers = [parser for name, field in fields.items() for parser in _parsers_for(model, source, name, field)]
    # A Caffe or SINGA net declares its own batch size, on which some of its layers depend.
    declared = max(each.batch_size for each in model.net.inputs.values())
    is_fixed = declared > 1 or ((onnx := onnx_layer(model.net)) and onnx.fixed_batch_size)
    stream = Stream(source.with_settings(batch_size=declared if is_fixed else BATCH))
    return functools.reduce(operator.or_, parsers, stream) | Prefetch()


def _first(source: Source) -> Record:
    if not len(source):
        raise DataError(f"{source!r} holds no records")
    return source[0]


def _parsers_for(model: Model, source: Source, name: str, field: str) -> list[Parser]:
    """Returns the parsers that make the net's input `name` from the records' `field`."""
    net, shape = model.net, image_shape(model.net, name)
    for node in nodes_for(net, "test", net.outputs):
        if isinstance(node.layer, Classifier) and node.inputs[1] == name and np.prod(shape) == 1:
            numbers = _class_numbers(model, source, net.shapes()[node.inputs[0]][1]) if field == "label" else {}
            return [Label(field, to=name), Map(functools.partial(_relabelled, numbers, shape), per="batch", field=name)]
    description = model.preprocessing or {"version": PREPROCESSING_VERSION, "fields": {}}
    settings = description["fields"].get(name, {})
    if not settings and name in model.prediction_inputs:
        _log.warning(f"{name}: the model records no preprocessing, so the values go in as they are stored")
    channels_last = is_channels_last(net, name)
    if len(shape) != 3 or not (settings or channels_last or isinstance(_first(source)[field], bytes)):
        # Reshaping would scramble an image whose channels are stored last; the net refuses it instead.
        return [Array(field, to=name, shape=None if is_image_shape(shape) and shape[0] > 1 else shape)]
    if settings.get("color") == "rgb" and not settings.get("stored_size") and has_unknown_colors(source):
        _log.warning(f"{source!r} is read as RGB; if it is BGR, as Caffe's are, see pack --source-color")
    # A source that knows its colour order hands on RGB. Any other is taken to be stored as the training data was.
    own = {"fields": {name: settings | ({"raw_order": "rgb"} if source.color_order else {})}}
    prepare = preparer(description | own, name, (shape[0], *(settings.get("size") or shape[1:])))
    return [Map((lambda value: prepare(value).transpose(1, 2, 0)) if channels_last else prepare, field=field, to=name)]


def _fields_for(model: Model, source: Source) -> dict[str, str]:
    """Maps each input to a field: the one of the same name, or else "image" for data and "label" for a target."""
    net, stored = model.net, _first(source)
    read = {name for node in nodes_for(net, "test", net.outputs) for name in node.inputs}
    fields = {name: name for name in net.inputs if name in read}
    for name in [name for name in fields if name not in stored]:
        field = "image" if name in model.prediction_inputs else "label"
        fits = field == "image" or np.size(stored.get(field, ())) == np.prod(net.inputs[name].shape)
        if field not in stored or field in fields.values() or not fits:
            hint = "; give labelled data, such as a folder for each class" if field not in stored else ""
            raise DataError(f"the net needs {name!r}, but the records of {source!r} have {', '.join(stored)}{hint}")
        fields[name] = field
    return fields


def _class_numbers(model: Model, source: Source, scores: int) -> dict[int, int]:
    """Maps the source's labels to the model's. The result is empty if they are the same."""
    names = [str(name) for name in source.classes or ()]
    known = [str(name) for name in model.classes or ()]
    if not names and all(name.isdecimal() for name in known) and list(map(int, known)) != list(range(len(known))):
        _log.warning(
            f"{source!r} names no classes, so its labels are taken to count the model's from 0, in the order "
            f"{some_of(known)}; if they are those names themselves, give class folders instead"
        )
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
        _log.warning(f"the model has no class names, so its scores are taken to be, in order, {some_of(names)}")
        model.classes = names
        return {}
    numbers = {name: number for number, name in enumerate(known)}
    if unknown := [name for name in names if name not in numbers]:
        raise DataError(f"{source!r} has classes that the model lacks: {some_of(unknown)}; it knows {some_of(known)}")
    return {label: numbers[name] for label, name in enumerate(names)}


def _relabelled(numbers: Mapping[int, int], shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
    return np.array([numbers.get(label, label) for label in labels.tolist()]).reshape(-1, *shape)
