"""Turns a segmenter's scores into a mask of any size."""

from __future__ import annotations

import cv2
import numpy as np


def best_labels(scores: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Returns the class with the highest of the scores (K, h, w) at each pixel, once they are resized to `size`.

    The classes are resized one at a time, since those of a large photo would not fit in memory together.
    """
    planes = (
        plane if plane.shape == size else cv2.resize(plane, size[::-1], interpolation=cv2.INTER_LINEAR)
        for plane in np.ascontiguousarray(scores, np.float32)
    )
    best, labels = next(planes).copy(), np.zeros(size, np.min_scalar_type(len(scores) - 1))
    for label, plane in enumerate(planes, 1):
        labels[plane > best] = label
        np.maximum(best, plane, out=best)
    return labels
