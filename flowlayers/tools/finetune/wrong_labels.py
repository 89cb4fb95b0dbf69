"""Ranks labels by how far the other records contradict them.

A net has seen its training labels, and may have learnt the wrong ones too. So each record is guessed instead by a ridge
regression on the features and labels of all the other records, which has a closed form for all of them at once.
"""

from __future__ import annotations

import numpy as np

from flowlayers.model.task import Kind

_PENALTIES = (0.0001, 0.001, 0.01, 0.1, 1.0, 10.0)
"""The ridge penalties that are tried, as shares of the mean eigenvalue of the features' scatter matrix."""


def suspect_labels(kind: Kind, features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the records whose guess contradicts their target, the worst first, and the (N, K) guesses of all.

    `targets` are (N, K), with rows of 0 and 1 for classes. Among several labels, -1 is unknown.
    """
    if len(targets) < 3:
        return np.zeros(0, int), targets
    known = targets >= 0 if kind == "multilabel" else np.ones(targets.shape, bool)
    targets = np.where(known, targets, (targets * known).sum(0) / np.maximum(known.sum(0), 1))
    scale = targets.std(0) + 1e-30 if kind == "regression" else 1
    guesses = left_out_guesses(features, targets / scale) * scale
    guesses = guesses.clip(targets.min(0), targets.max(0))  # An odd image is otherwise guessed to be far out.
    if kind == "classification":
        doubt = guesses.max(1) - (guesses * targets).sum(1)
    elif kind == "multilabel":
        doubt = (np.where(targets > 0.5, 0.5 - guesses, guesses - 0.5) * known).max(1)
    else:
        errors = np.abs(guesses - targets)
        doubt = (errors / (errors.mean(0) + 1e-30)).max(1) - 3  # An error of under three times the usual is no sign.
    order = np.argsort(-doubt, kind="stable")
    return order[doubt[order] > 0], guesses


def left_out_guesses(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns each record's guess by a fit without it, for the penalty at which those guesses are best."""
    centred, mean = features - features.mean(0), targets.mean(0)
    eigenvalues, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))
    eigenvalues, rotated = np.maximum(eigenvalues, 0), centred @ axes.astype(np.float32)
    moments, squares = rotated.T @ (targets - mean), np.square(rotated)

    def guesses(penalty: float) -> np.ndarray:
        shrink = (1 / (eigenvalues + penalty * (eigenvalues.mean() or 1))).astype(np.float32)
        fitted, leverage = mean + rotated @ (moments * shrink[:, None]), squares @ shrink + 1 / len(targets)
        return targets - (targets - fitted) / np.maximum(1 - leverage, 1e-6)[:, None]

    return min(map(guesses, _PENALTIES), key=lambda each: float(np.square(each - targets).mean()))
