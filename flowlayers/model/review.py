"""Collects a classifier's confusion matrix and worst mistakes during an evaluation."""

from __future__ import annotations

import base64
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from flowlayers.layers.classification import Classifier
from flowlayers.model.model import Model
from flowlayers.model.preprocessing import field_settings, is_channels_last
from flowlayers.model.previews import as_pixels, as_png, is_image_shape, shrink_to_fit
from flowlayers.net.recording import nodes_for
from flowlayers.net.scores import softmax_behind
from flowlayers.stream import Batch

MOST_MISTAKES = 24
PICTURE_SIDE = 128


@dataclass(frozen=True, order=True)
class Mistake:
    """A misclassified record.

    `loss` is -log of the true label's probability, `probability` is that of the guess, and `picture` is a PNG in
    base64.
    """

    loss: float
    record: str
    label: int
    guess: int
    probability: float
    picture: str | None = field(compare=False)


@dataclass
class Review:
    """Accumulates a confusion matrix and the worst mistakes, in memory that does not grow with the number of records.

    `scores`, `labels` and `image` are names of values in the net. The guess is the class with the highest score. As in
    the accuracy, a tie counts as a mistake.
    """

    scores: str
    labels: str
    classes: list[str]
    ignore_label: int | None
    is_softmax: bool
    """Whether the scores are probabilities already."""
    image: str | None
    preprocessing: Mapping[str, Any] | None
    """The preprocessing of the input `image`."""
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    """The number of records for each (label, guess)."""
    mistakes: list[Mistake] = field(default_factory=list)
    """The mistakes with the highest loss, in falling order."""

    @classmethod
    def of(cls, model: Model, phase: str) -> Review | None:
        """Returns an empty review for the first classifier in `phase` that has one label a record, or None.

        A classifier that reads the field "label" is preferred, since the model's class names belong to that field.
        """
        net, shapes = model.net, model.net.shapes()
        found = [
            (node.inputs, node.layer)
            for node in nodes_for(net, phase, net.outputs)
            if isinstance(node.layer, Classifier)
            and node.inputs[1] in net.inputs
            and math.prod(shapes[node.inputs[0]][2:]) == math.prod(shapes[node.inputs[1]][1:]) == 1
            and shapes[node.inputs[0]][0] == shapes[node.inputs[1]][0]
        ]
        if not found:
            return None
        (scores, labels), layer = min(found, key=lambda each: each[0][1] != "label")
        nodes = nodes_for(net, phase, [scores])
        read = {name for node in nodes for name in node.inputs}
        read -= {name for name in net.inputs if is_channels_last(net, name)}  # Pictures are drawn from (C, H, W).
        image = next(
            (name for name, source in net.inputs.items() if name in read and is_image_shape(source.shape)), None
        )
        names = dict(enumerate(model.classes or ())) if labels == "label" or "label" not in net.inputs else {}
        return cls(
            scores,
            labels,
            [str(names.get(number, number)) for number in range(shapes[scores][1])],
            layer.ignore_label,
            softmax_behind(net, scores) is not None,
            image,
            field_settings(model.preprocessing, image) if image else None,
        )

    @classmethod
    def merged(cls, reviews: Sequence[Review]) -> Review:
        """Combines the reviews of several ranks into one."""
        confusion = sum((review.confusion for review in reviews), Counter[tuple[int, int]]())
        mistakes = _worst(mistake for review in reviews for mistake in review.mistakes)
        return replace(reviews[0], confusion=confusion, mistakes=mistakes)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The values of the net that `add` needs."""
        return (self.scores,)

    def add(self, batch: Mapping[str, Any], outputs: Mapping[str, np.ndarray]) -> None:
        labels = np.asarray(batch[self.labels]).reshape(-1).astype(np.int64)
        if not len(rows := np.flatnonzero(labels != self.ignore_label)):
            return
        labels, indices = labels[rows], np.arange(len(rows))
        scores = np.nan_to_num(outputs[self.scores]).reshape(-1, len(self.classes))[rows].astype(np.float64)
        other_scores = scores.copy()
        other_scores[indices, labels] = -np.inf
        guesses = np.where(scores[indices, labels] > other_scores.max(1), labels, other_scores.argmax(1))
        self.confusion.update(zip(labels.tolist(), guesses.tolist(), strict=True))

        wrong = guesses != labels
        rows, labels, guesses, scores = rows[wrong], labels[wrong], guesses[wrong], scores[wrong]
        if self.is_softmax:
            logs = np.log(np.maximum(scores, np.finfo(np.float32).tiny))
        else:
            logs = scores - scores.max(1, keepdims=True)
            logs -= np.log(np.exp(logs).sum(1, keepdims=True))
        losses = -logs[np.arange(len(rows)), labels]
        for k in np.argsort(-losses, kind="stable"):
            if len(self.mistakes) == MOST_MISTAKES and losses[k] <= self.mistakes[-1].loss:
                break
            row, guess = int(rows[k]), int(guesses[k])
            record = batch.describe(row) if isinstance(batch, Batch) else f"row {row} of a batch"
            probability, picture = math.exp(logs[k, guess]), self._picture(batch, row)
            mistake = Mistake(float(losses[k]), record, int(labels[k]), guess, probability, picture)
            self.mistakes = _worst([*self.mistakes, mistake])

    def to_json(self) -> dict[str, Any]:
        """Returns JSON-ready data. `confusion` lists [label, guess, count], with indices into `classes`."""
        return {
            "scores": self.scores,
            "classes": self.classes,
            "confusion": [[*pair, count] for pair, count in sorted(self.confusion.items())],
            "mistakes": [asdict(mistake) for mistake in self.mistakes],
        }

    def _picture(self, batch: Mapping[str, Any], row: int) -> str | None:
        if self.image is None:
            return None
        pixels = as_pixels(np.asarray(batch[self.image])[row], self.preprocessing)
        return base64.b64encode(as_png(shrink_to_fit(pixels, PICTURE_SIDE))).decode()


def _worst(mistakes: Iterable[Mistake]) -> list[Mistake]:
    return sorted(mistakes, reverse=True)[:MOST_MISTAKES]
