"""Measures a saved model on a data set."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from flowlayers.data import Source
from flowlayers.errors import NetError
from flowlayers.layers.classification import Classifier
from flowlayers.layers.loss import Loss
from flowlayers.model.description import describe, rebuild
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.model.review import Review
from flowlayers.model.training_model import TrainingModel
from flowlayers.net.algorithms import ContrastiveDivergence
from flowlayers.net.recording import nodes_for
from flowlayers.net.scores import softmax_behind
from flowlayers.report.classes import ClassFigures, class_figures
from flowlayers.report.run import algorithm_for
from flowlayers.stream import Batch
from flowlayers.tools.evaluation_data import stream_for


@dataclass(frozen=True)
class Evaluation:
    """`classes` and `confusion`, a list of [label, guess, count], are empty unless each record has one class."""

    records: int
    metrics: dict[str, float]
    classes: list[ClassFigures]
    confusion: list[list[int]]

    def to_json(self) -> dict[str, Any]:
        classes = [asdict(each) for each in self.classes]
        return {"records": self.records, **self.metrics, "classes": classes, "confusion": self.confusion}


def evaluate(
    model: Model, source: Source, workers: int | None = None, progress: Callable[[int], object] = lambda n: None
) -> Evaluation:
    """The metrics of the test phase, as a job would log them, with the model's own preprocessing."""

    def counted(batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            progress(len(batch.records))

    model = _measurable(model)
    stream = stream_for(model, source)
    review = Review.of(model, "test")
    view = TrainingModel.view(model)
    with view.device_stream(stream).epoch(0, workers=workers) as batches:
        metrics = view.evaluate_and_review(counted(batches), "test", review)
    found = review.to_json() if review else {"classes": [], "confusion": []}
    return Evaluation(len(source), metrics, class_figures(found), found["confusion"])


def _measurable(model: Model) -> Model:
    """The model, or one like it that has a loss: an RBM's reconstruction error, or that of a final Softmax."""
    net, algorithm = model.net, algorithm_for(model.net)
    if any(isinstance(node.layer, Loss | Classifier) for node in nodes_for(net, "test", net.outputs)):
        return model
    net = net if isinstance(algorithm, ContrastiveDivergence) else _with_loss(net)
    twin = Model(net, device=model.device, algorithm=algorithm)
    twin.load_weights(model.parameters)
    twin.preprocessing, twin.classes = model.preprocessing, model.classes
    return twin


def _with_loss(net: Net) -> Net:
    """A deploy net, with a SoftmaxLoss on the scores of its last Softmax."""
    shapes, description = net.shapes(), describe(net)
    ends = [node for name in net.outputs if (node := softmax_behind(net, name))]
    if not (ends := [node for node in ends if math.prod(shapes[node.name][2:]) == 1]):
        raise NetError("the net has no loss, no accuracy and no final Softmax over classes to measure; use predict")
    label, loss = (name + "_" * (name in shapes) for name in ("label", "loss"))
    description["inputs"].append({"name": label, "shape": [], "batch_size": shapes[ends[-1].name][0]})
    layer = {"type": "SoftmaxLoss", "settings": {}, "parameters": {}}
    description["nodes"].append({"name": loss, "inputs": [ends[-1].inputs[0], label], **layer})
    description["outputs"].append(loss)
    return rebuild(description)
