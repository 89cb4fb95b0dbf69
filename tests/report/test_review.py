import base64
import io
import json
import pickle

import numpy as np
import PIL.Image
import pytest

import flowlayers as fl
from flowlayers.model.previews import as_pixels
from flowlayers.model.review import MOST_MISTAKES, Review


def judged(layer=None, classes=3):
    """A model whose scores are an input, so that a test can choose them."""
    return fl.Model(fl.Net((layer or fl.layers.SoftmaxLoss())(fl.Input("scores", (classes,)), fl.Input("label"))))


def review_of(model, scores, labels):
    review = Review.of(model, "test")
    review.add({"label": np.array(labels)}, {"scores": np.array(scores, np.float32)})
    return review


def test_a_tie_counts_against_the_label_and_an_ignored_label_not_at_all():
    model = judged(fl.layers.SoftmaxLoss(ignore_label=9))
    found = review_of(model, [[2, 0, 0], [1, 1, 0], [0, 0, 5], [0, 9, 0]], [0, 0, 1, 9]).to_json()
    assert found["confusion"] == [[0, 0, 1], [0, 1, 1], [1, 2, 1]]
    assert [(each["label"], each["guess"]) for each in found["mistakes"]] == [(1, 2), (0, 1)]
    assert found["mistakes"][0]["probability"] == pytest.approx(np.exp(5) / (np.exp(5) + 2))


def test_ranks_merge_to_what_one_process_finds_and_an_empty_share_adds_nothing():
    random, model = np.random.default_rng(0), judged(classes=1000)
    scores, labels = random.normal(size=(200, 1000)), random.integers(1000, size=200)
    shares = [review_of(model, scores[part], labels[part]) for part in np.split(np.arange(200), [0, 70])]
    merged, whole = Review.merged(pickle.loads(pickle.dumps(shares))), review_of(model, scores, labels)
    assert merged.confusion == whole.confusion
    assert [each.loss for each in merged.mistakes] == [each.loss for each in whole.mistakes]
    assert len(merged.mistakes) == MOST_MISTAKES
    assert len(json.dumps(merged.to_json())) < 20_000


def test_probabilities_are_not_put_through_softmax_again():
    chances = fl.layers.Softmax(name="scores")(fl.Input("x", (2,)))
    model = fl.Model(fl.Net(fl.layers.Accuracy()(chances, fl.Input("label"))))
    assert review_of(model, [[0.9, 0.1]], [1]).mistakes[0].probability == pytest.approx(0.9)


def test_regression_and_segmentation_have_no_review():
    maps = fl.Input("image", (2, 4, 4))
    for loss in fl.layers.EuclideanLoss()(maps, maps), fl.layers.SoftmaxLoss()(maps, fl.Input("mask", (4, 4))):
        assert Review.of(fl.Model(fl.Net(loss)), "test") is None


@pytest.mark.parametrize(
    "settings",
    [
        {"mean": (104, 117, 123), "std": (50, 60, 70), "scale": 3, "color": "bgr"},
        {"mean": np.random.default_rng(1).uniform(0, 255, (3, 9, 9)), "size": 6, "crop": "center"},
    ],
)
def test_a_mistake_shows_the_pixels_of_its_record(settings):
    pixels = np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    stream = fl.data.Arrays({"image": [file.getvalue()], "label": [0]}) | fl.parsers.Image(**settings)
    (batch,) = stream.epoch(0)
    scores = fl.layers.InnerProduct(2, name="scores")(fl.Input("image", batch["image"].shape[1:]))
    model = fl.Model(fl.Net(fl.layers.SoftmaxLoss()(scores, fl.Input("label"))))
    model.preprocessing = stream.preprocessing()
    review = Review.of(model, "test")
    review.add(batch, {"scores": np.array([[0.0, 1.0]])})
    (mistake,) = review.mistakes
    assert mistake.record == batch.describe(0)
    shown = np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(mistake.picture))))
    np.testing.assert_array_equal(shown, pixels[1:7, 1:7] if "crop" in settings else pixels)


def test_values_that_are_no_pixels_are_stretched():
    assert as_pixels(np.array([[[-0.5, 0.0], [0.0, 2.0]]]), None)[..., 0].tolist() == [[0, 51], [51, 255]]
