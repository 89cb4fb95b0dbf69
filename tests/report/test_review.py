import base64
import io
import json
import pickle

import numpy as np
import PIL.Image
import pytest

import flowlayers as fl
from flowlayers.model.previews import as_pixels
from flowlayers.model.reviews import merged, review_for


def judged(layer=None, classes=3):
    """A model whose scores are an input, so that a test can choose them."""
    return fl.Model(fl.Net((layer or fl.layers.SoftmaxLoss())(fl.Input("scores", (classes,)), fl.Input("label"))))


def review_of(model, scores, labels):
    review = review_for(model, "test")
    review.add({"label": np.array(labels)}, {"scores": np.array(scores, np.float32)})
    return review.findings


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
    joined, whole = merged(pickle.loads(pickle.dumps(shares))), review_of(model, scores, labels)
    assert joined.confusion == whole.confusion
    assert [each["loss"] for each in joined.mistakes] == [each["loss"] for each in whole.mistakes]
    assert len(joined.mistakes) == 24
    assert len(json.dumps(joined.to_json())) < 20_000


def test_probabilities_are_not_put_through_softmax_again():
    chances = fl.layers.Softmax(name="scores")(fl.Input("x", (2,)))
    model = fl.Model(fl.Net(fl.layers.Accuracy()(chances, fl.Input("label"))))
    assert review_of(model, [[0.9, 0.1]], [1]).mistakes[0]["probability"] == pytest.approx(0.9)


def test_the_losses_say_which_review_a_net_gets_and_an_autoencoder_gets_none():
    maps, rows, L = fl.Input("image", (2, 4, 4)), fl.Input("x", (3,)), fl.layers
    losses = {
        None: L.EuclideanLoss()(L.InnerProduct(3)(rows), rows),
        "regression": L.HuberLoss()(rows, fl.Input("y", (3,))),
        "multilabel": L.FocalLoss()(rows, fl.Input("y", (3,))),
        "classification": L.SoftmaxLoss()(rows, fl.Input("y", (3,))),
        "segmentation": L.SoftmaxLoss()(maps, fl.Input("mask", (4, 4))),
    }
    reviews = (review_for(fl.Model(fl.Net(loss)), "test") for loss in losses.values())
    assert [review and review.findings.task.kind for review in reviews] == list(losses)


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
    review = review_for(model, "test")
    review.add(batch, {"scores": np.array([[0.0, 1.0]])})
    (mistake,) = review.findings.mistakes
    assert mistake["record"] == batch.describe(0)
    shown = np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(mistake["picture"]))))
    np.testing.assert_array_equal(shown, pixels[1:7, 1:7] if "crop" in settings else pixels)


def test_values_that_are_no_pixels_are_stretched():
    assert as_pixels(np.array([[[-0.5, 0.0], [0.0, 2.0]]]), None)[..., 0].tolist() == [[0, 51], [51, 255]]
