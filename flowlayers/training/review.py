"""What a classifier got wrong in an evaluation: its confusions, and its worst mistakes with their pictures."""

from __future__ import annotations

import base64
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from flowlayers.layers.loss.classification import Classifier
from flowlayers.layers.neuron.softmax import Softmax
from flowlayers.net.recording import nodes_for
from flowlayers.stream import Batch

if TYPE_CHECKING:
    from flowlayers.training.model import Model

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
            bool(nodes) and isinstance(nodes[-1].layer, Softmax),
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


def is_picture(shape: Sequence[int]) -> bool:
    """Whether a record of this shape is (C, H, W), and more than a single row or column."""
    return len(shape) == 3 and min(shape[1:]) > 1


def as_pixels(image: np.ndarray, preprocessing: Mapping[str, Any] | None) -> np.ndarray:
    """A (C, H, W) input of a net as uint8 (H, W, 3) RGB, with the normalisation in its field's description undone.

    Values that are not then pixels of 0 to 255 are stretched to that range. Other than three channels are averaged.
    """
    values, settings = np.nan_to_num(image).astype(np.float64), preprocessing or {}
    mean = settings.get("mean", 0)
    if isinstance(mean, Mapping):
        # A mean image was taken off before the crop, whose place is not known: the centre is exact in evaluation.
        mean = np.frombuffer(base64.b64decode(mean["float32"]), "<f4").reshape(mean["shape"])
        top, left = np.subtract(mean.shape[1:], values.shape[1:]) // 2
        centre = mean[:, top : top + values.shape[1], left : left + values.shape[2]]
        mean = centre if centre.shape == values.shape else mean.mean((1, 2), keepdims=True)
    else:
        mean = np.reshape(mean, (-1, 1, 1))
    std = np.reshape(settings.get("std", 1), (-1, 1, 1))
    if {len(mean), len(std)} <= {1, len(values)}:  # A later parser may have changed the channels.
        values = values * std / (settings.get("scale") or 1) + mean
    if len(values) != 3:
        values = values.mean(0, keepdims=True).repeat(3, 0)
    low, high = values.min(), values.max()
    are_pixels = (preprocessing is not None or image.dtype == np.uint8) and low > -128 and 1.5 < high < 384
    if not are_pixels and high > low:
        values = (values - low) * (255 / (high - low))
    values = values[::-1] if settings.get("color") == "bgr" else values
    return np.ascontiguousarray(np.clip(np.rint(values), 0, 255).astype(np.uint8).transpose(1, 2, 0))


def shrunk(pixels: np.ndarray, side: int) -> np.ndarray:
    """(H, W, 3) pixels with no side longer than `side`."""
    factor = min(side / max(pixels.shape[:2]), 1)
    height, width = (max(round(length * factor), 1) for length in pixels.shape[:2])
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def as_png(pixels: np.ndarray) -> bytes:
    """The file for uint8 (H, W, 3) RGB."""
    return cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()
