"""scikit-learn agrees on every metric, for any scores, ties, missing classes and division into batches and ranks."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from flowlayers.model.reviews import merged
from flowlayers.model.reviews.classification import ClassFindings
from flowlayers.model.reviews.multilabel import LabelFindings
from flowlayers.model.reviews.records import Records
from flowlayers.model.reviews.regression import NumberFindings
from flowlayers.model.reviews.segmentation import MaskFindings
from flowlayers.model.task import Task

CASES = given(st.integers(0, 999).map(np.random.default_rng), st.integers(3, 30), st.integers(2, 5))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def found(kind, scores, targets, ignore=None):
    ranks = []
    for rows in np.array_split(np.arange(len(scores)), 3):
        findings = kind(Task("", "scores", scores.shape[1], "label", ignore), list("abcde")[: scores.shape[1]])
        findings.add(scores[rows], targets[rows], {}, Records(None, None))
        ranks.append(pickle.loads(pickle.dumps(findings)))
    whole = merged(ranks)
    columns = {key: [np.nan if row[key] is None else row[key] for row in whole.table()] for key in whole.table()[0]}
    return whole.metrics(), columns


def assert_counts_agree(columns, true, guesses, **options):
    wanted = metrics.precision_recall_fscore_support(true, guesses, zero_division=np.nan, **options)
    for key, values in zip(("precision", "recall", "f1", "records"), wanted, strict=True):
        np.testing.assert_allclose(columns[key], values)


@CASES
def test_one_class(random, records, classes):
    scores, labels = random.normal(size=(records, classes)), random.integers(classes, size=records)
    whole, columns = found(ClassFindings, scores, labels)
    assert_counts_agree(columns, labels, scores.argmax(1), labels=range(classes))
    assert whole["macro_f1"] == pytest.approx(metrics.f1_score(labels, scores.argmax(1), average="macro"))


@CASES
def test_several_classes(random, records, classes):
    scores, true = (
        random.integers(-3, 4, (records, classes)).astype(np.float32),
        random.random((records, classes)) < 0.3,
    )
    whole, columns = found(LabelFindings, scores, true.astype(np.float32))
    assert_counts_agree(columns, true, scores > 0)
    precisions = np.where(true.any(0), metrics.average_precision_score(true, scores, average=None), np.nan)
    np.testing.assert_allclose(columns["average_precision"], precisions)
    assert whole["accuracy"] == metrics.accuracy_score(true, scores > 0)
    assert not true.any() or whole["mean_average_precision"] == pytest.approx(np.nanmean(precisions))


def test_an_unknown_label_does_not_count():
    whole, columns = found(LabelFindings, np.array([[3.0], [2], [1]]), np.array([[-1], [0], [1]]), ignore=-1)
    assert (columns["precision"], columns["average_precision"], whole["accuracy"]) == (
        [0.5],
        [0.5],
        pytest.approx(2 / 3),
    )


@CASES
def test_numbers(random, records, count):
    true, guesses = (random.normal(size=(2, records, count)) + 1e4).astype(np.float32).astype(np.float64)
    whole, columns = found(NumberFindings, guesses, true)
    for key, measure in {
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
    }.items():
        np.testing.assert_allclose(columns[key], measure(true, guesses, multioutput="raw_values"))
    assert whole == pytest.approx(
        {"mae": metrics.mean_absolute_error(true, guesses), "r2": metrics.r2_score(true, guesses)}
    )


@CASES
def test_masks(random, records, classes):
    scores, masks = (
        random.normal(size=(records, classes, 2, 3)).astype(np.float32),
        random.integers(-1, 2, (records, 2, 3)),
    )
    whole, columns = found(MaskFindings, scores, masks, ignore=-1)
    true, guesses = masks[masks >= 0], scores.argmax(1)[masks >= 0]
    assert_counts_agree(columns, true, guesses, labels=range(classes))
    means = {"mean_iou": metrics.jaccard_score, "mean_dice": metrics.f1_score}
    wanted = {key: measure(true, guesses, average="macro") for key, measure in means.items()}
    assert whole == pytest.approx(wanted | {"accuracy": metrics.accuracy_score(true, guesses)})
