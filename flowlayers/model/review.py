"""What a classifier got wrong in an evaluation: its confusions, and its worst mistakes with their pictures."""

from __future__ import annotations

import base64
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from flowlayers.layers.classification import Classifier
from flowlayers.model.pictures import as_pixels, as_png, is_picture, shrunk
from flowlayers.net.recording import nodes_for
from flowlayers.net.scores import softmax_behind
from flowlayers.stream import Batch

if TYPE_CHECKING:
    from flowlayers.model.model import Model

MOST_MISTAKES = 24
PICTURE_SIDE = 128


@dataclass(frozen=True, order=True)
class Mistake:
    """`loss` is -log of the label's probability, `probability` is the guess's, and `picture` is a PNG in base64."""

    loss: float
    record: str
    label: int
    guess: int
    probability: float
    picture: str | None = field(compare=False)


@dataclass
class Review:
    """Gathers batch by batch, in memory that does not grow with the records.

    The guess is the class of the highest score. As in the accuracy, a tie counts against the label.
    """

    scores: str
    labels: str
    classes: list[str]
    ignore_label: int | None
    is_softmax: bool
    """Whether the scores are probabilities already."""
    image: str | None
    preprocessing: Mapping[str, Any] | None
    """That of `image`."""
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    """Records by (label, guess)."""
    mistakes: list[Mistake] = field(default_factory=list)
    """The worst first."""

    @classmethod
    def of(cls, model: Model, phase: str) -> Review | None:
        """For the first classifier in `phase` that takes one label for each record from the batch, if there is one.

        A field named "label" comes first, since the class names are its own.
        """
        net, shapes = model.net, model.net.shapes()
        found = [
            (node.inputs, node.layer)
            for node in nodes_for(net, phase, net.outputs)
            if isinstance(node.layer, Classifier)
            and node.inputs[1] in net.inputs
            and math.prod(shapes[node.inputs[0]][2:]) == 1
            and shapes[node.inputs[0]][0] == shapes[node.inputs[1]][0]
        ]
        if not found:
            return None
        (scores, labels), layer = min(found, key=lambda each: each[0][1] != "label")
        nodes = nodes_for(net, phase, [scores])
        read = {name for node in nodes for name in node.inputs}
        image = next((name for name, source in net.inputs.items() if name in read and is_picture(source.shape)), None)
        names = dict(enumerate(model.classes or ())) if labels == "label" or "label" not in net.inputs else {}
        return cls(
            scores,
            labels,
            [str(names.get(number, number)) for number in range(shapes[scores][1])],
            layer.ignore_label,
            softmax_behind(net, scores) is not None,
            image,
            (model.preprocessing or {}).get("fields", {}).get(image),
        )

    @classmethod
    def merged(cls, reviews: Sequence[Review]) -> Review:
        """As if one review had seen the batches of them all."""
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
        labels, places = labels[rows], np.arange(len(rows))
        scores = np.nan_to_num(outputs[self.scores]).reshape(-1, len(self.classes))[rows].astype(np.float64)
        rivals = scores.copy()
        rivals[places, labels] = -np.inf
        guesses = np.where(scores[places, labels] > rivals.max(1), labels, rivals.argmax(1))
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
            chance, picture = math.exp(logs[k, guess]), self._picture(batch, row)
            mistake = Mistake(float(losses[k]), record, int(labels[k]), guess, chance, picture)
            self.mistakes = _worst([*self.mistakes, mistake])

    def to_json(self) -> dict[str, Any]:
        """`confusion` lists [label, guess, count] for the pairs that occurred; labels and guesses index `classes`."""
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
        return base64.b64encode(as_png(shrunk(pixels, PICTURE_SIDE))).decode()


def _worst(mistakes: Iterable[Mistake]) -> list[Mistake]:
    return sorted(mistakes, reverse=True)[:MOST_MISTAKES]
