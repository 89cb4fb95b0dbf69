"""Measures a saved model on a data set, which it first fits to the model's preprocessing, inputs and labels."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.data import Folder, Source
from flowlayers.data.names import some_of
from flowlayers.data.relabelling import relabelled
from flowlayers.errors import DataError, NetError
from flowlayers.layers import HuberLoss, SigmoidCrossEntropyLoss, SoftmaxLoss
from flowlayers.layers.classification import Classifier
from flowlayers.layers.layer import name_in_files
from flowlayers.layers.loss import Loss
from flowlayers.model.description import describe, rebuild
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.model.predicting import batch_size_for
from flowlayers.model.preprocessing import image_shape, is_channels_last
from flowlayers.model.previews import is_image_shape
from flowlayers.model.reviews import review_for
from flowlayers.model.reviews.classification import ClassFindings
from flowlayers.model.reviews.findings import Row
from flowlayers.model.reviews.records import StoredRecords
from flowlayers.model.task import Kind, Task, kind_of, task_of
from flowlayers.model.training_model import TrainingModel
from flowlayers.net.algorithms import ContrastiveDivergence
from flowlayers.net.recording import nodes_for
from flowlayers.net.scores import pretrained_head, softmax_behind
from flowlayers.onnx_import.layer import class_scores, onnx_layer
from flowlayers.parsers import Array, Label, Map
from flowlayers.parsers.mask_labels import IGNORED, MaskLabels, MaskValues
from flowlayers.parsers.prepare import preparer
from flowlayers.report.run import algorithm_for
from flowlayers.stream import Batch, Prefetch, Stream
from flowlayers.stream.interfaces import Parser
from flowlayers.stream.rows import Record
from flowlayers.stream.stream import PREPROCESSING_VERSION
from flowlayers.tools.inspect import has_unknown_colors
from flowlayers.tools.tasks.layout import Layout
from flowlayers.tools.tasks.masks import mask_field
from flowlayers.tools.tasks.parts import label_field
from flowlayers.tools.tasks.targets import UNKNOWN, Targets, label_parsers

_LOSSES: dict[Kind, tuple[type[Loss], dict[str, Any]]] = {
    "classification": (SoftmaxLoss, {}),
    "multilabel": (SigmoidCrossEntropyLoss, {"normalization": "valid"}),
    "regression": (HuberLoss, {}),
    "segmentation": (SoftmaxLoss, {"ignore_label": IGNORED}),
}
_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Evaluation:
    """`table` has the metrics of each class or number. A classifier's `confusion` lists [label, guess, count]."""

    records: int
    metrics: dict[str, float]
    kind: Kind | None = None
    table: list[Row] = dataclasses.field(default_factory=list)
    confusion: list[list[int]] = dataclasses.field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        rows = {"classes": [], "numbers": self.table} if self.kind == "regression" else {"classes": self.table}
        return {"records": self.records, **self.metrics, **rows, "confusion": self.confusion}


def evaluate(
    model: Model,
    source: Source,
    workers: int | None = None,
    progress: Callable[[int], object] = lambda n: None,
    layout: Layout | None = None,
) -> Evaluation:
    """Computes the metrics of the test phase, as a job would log them, using the model's own preprocessing."""

    def counted(batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            progress(len(batch.records))

    model = _with_metrics(model)
    layout = layout or Layout()
    stream, records = stream_for(model, source, layout), None
    if MaskValues.of(model.preprocessing):  # A mask is judged at its own size, as `predict` writes it.
        records = StoredRecords(source, model.preprocessing, image_shape(model.net, "image"), _masks_in(source, layout))
    review = review_for(model, "test", records)
    view = TrainingModel.view(model)
    with view.device_stream(stream).epoch(0, workers=workers) as batches:
        metrics = view.evaluate_and_review(counted(batches), "test", review)
    if review is None:
        return Evaluation(len(source), metrics)
    found = review.findings
    confusion = found.pairs() if isinstance(found, ClassFindings) else []
    return Evaluation(len(source), metrics | found.metrics(), found.task.kind, found.table(), confusion)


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
    """Returns a copy of the net with a loss: that of the task which an ONNX file states, or else a SoftmaxLoss."""
    shapes, description = net.shapes(), describe(net)
    kind, scores = kind_of(net) or ("classification", _logits_of(net))
    layer, settings = _LOSSES[kind]
    target, loss = (
        f"{name}_" if name in shapes else name for name in ("mask" if kind == "segmentation" else "label", "loss")
    )
    shape = {"classification": (), "segmentation": shapes[scores][2:]}.get(kind, shapes[scores][1:])
    description["inputs"].append({"name": target, "shape": list(shape), "batch_size": shapes[scores][0]})
    node = {"name": loss, "inputs": [scores, target], "type": name_in_files(layer), "settings": settings}
    description["nodes"].append(node | {"parameters": {}})
    description["outputs"].append(loss)
    return rebuild(description)


def _logits_of(net: Net) -> str:
    """Returns the name of the scores that go into a last Softmax, or that a head or an ONNX graph gives."""
    shapes = net.shapes()
    ends = [node for name in net.outputs if (node := softmax_behind(net, name))]
    logits = [node.inputs[0] for node in ends if math.prod(shapes[node.name][2:]) == 1]
    if head := pretrained_head(net):
        logits.append(head.name)
    if not (logits := logits or list(class_scores(net).values())[:1]):
        raise NetError("the net has no loss, no accuracy and no final Softmax over classes to measure; use predict")
    return logits[-1]


def example_of(source: Source) -> tuple[int, ...] | None:
    """Returns the shape of a batch of the source's raw images, for a foreign net that declares no input shape."""
    image = _first(source).get("image")
    return (1,) * (4 - image.ndim) + image.shape if isinstance(image, np.ndarray) else None


def stream_for(model: Model, source: Source, layout: Layout) -> Stream:
    """Returns a stream of each record once. A model with no class names is given the source's, if they fit."""
    classes, task = len(source.classes or ()), task_of(model.net)
    has_rows = classes > 1 and np.shape(_first(source).get("label", 0)) == (classes,)
    if (has_rows or (task and task.kind == "multilabel")) and not (task and task.kind == "regression"):
        if model.classes and not set(source.classes or ()).isdisjoint(model.classes):
            _check_known(source, list(map(str, source.classes or ())), list(map(str, model.classes)))
        source = relabelled(source, model.classes)
    parsers = _target_parsers(model, source, task, layout) if task else []
    fields = _fields_for(model, source, task.target if task and parsers else None)
    parsers += [parser for name, field in fields.items() for parser in _parsers_for(model, source, name, field)]
    # A Caffe or SINGA net declares its own batch size, on which some of its layers depend.
    declared = max(each.batch_size for each in model.net.inputs.values())
    is_fixed = declared > 1 or ((onnx := onnx_layer(model.net)) and onnx.fixed_batch_size)
    stream = Stream(source.with_settings(batch_size=declared if is_fixed else batch_size_for(model.net)))
    return functools.reduce(operator.or_, parsers, stream) | Prefetch()


def _target_parsers(model: Model, source: Source, task: Task, layout: Layout) -> list[Parser]:
    """Returns the parsers that read the target as a fine-tuning does, or none if it is a plain label or array."""
    if task.kind == "segmentation":
        if (values := MaskValues.of(model.preprocessing)) is None:
            return []
        height, width = model.net.inputs[task.target].shape
        return [MaskLabels(values, (height, width), _masks_in(source, layout), task.target)]
    field, names = label_field(source, layout), list(map(str, model.classes or ()))
    is_fitting = task.target == "label" and field in _first(source) and len(names) == task.count
    if not is_fitting or model.net.inputs["label"].shape not in ((), (task.count,)):
        return []
    if task.kind != "classification" or np.size(_first(source)[field]) > 1:
        return label_parsers(Targets(task.kind, names, field, task.ignore == UNKNOWN), source, task.is_soft)
    if not (task.is_soft or field != "label"):
        return []
    numbers = functools.partial(_relabelled, _class_numbers(model, source, task.count), ())
    return [
        Label(field, to="label"),
        Map(numbers, per="batch", field="label"),
        Label(one_hot=task.count if task.is_soft else None),
    ]


def _masks_in(source: Source, layout: Layout) -> str:
    if (field := mask_field(source, layout.masks)) is None:
        raise DataError(
            f"the model is a segmenter, but {source!r} has no masks; put them in a folder `masks` beside a folder "
            "`images`, or name their folder or column with --set masks"
        )
    return field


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


def _fields_for(model: Model, source: Source, parsed: str | None) -> dict[str, str]:
    """Maps each input to a field: the one of the same name, or else "image" for data and "label" for a target.

    The input `parsed` has its parsers already, and is left out.
    """
    net, stored = model.net, _first(source)
    read = {name for node in nodes_for(net, "test", net.outputs) for name in node.inputs}
    fields = {name: name for name in net.inputs if name in read and name != parsed}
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
    _check_known(source, names, known)
    return {label: numbers[name] for label, name in enumerate(names)}


def _check_known(source: Source, names: Sequence[str], known: Sequence[str]) -> None:
    if unknown := sorted(set(names).difference(known), key=names.index):
        raise DataError(f"{source!r} has classes that the model lacks: {some_of(unknown)}; it knows {some_of(known)}")


def _relabelled(numbers: Mapping[int, int], shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
    return np.array([numbers.get(label, label) for label in labels.tolist()]).reshape(-1, *shape)
