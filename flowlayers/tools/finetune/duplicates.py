"""Finds held-out images that are copies of training images: resized, saved again, brightened, mirrored or trimmed.

The nearest features and the nearest pixels propose a few candidates, and their detail decides. Features alone would not
do, since a trained net gives nearly the same ones to different images of one class.
"""

from __future__ import annotations

from collections.abc import Iterator

import cv2
import numpy as np

SKETCH_SIDE = 32
_LEAST_LIKENESS, _TIMES_CLOSER = (0.85, 0.98), 8
"""A copy differs so many times less than the usual second-best candidate does, within these bounds on its likeness."""
_CANDIDATES, _ROWS_AT_ONCE = 2, 512
_LEAST_UNALIGNED = 0.5
"""A candidate whose sketch correlates less than this, before the two are lined up, is not looked at further."""

Images = tuple[np.ndarray, np.ndarray]
"""The (N, C) features of some images, and their sketches: small copies (N, side, side, ...) of them."""


def near_duplicates(train: Images, held_out: Images) -> list[tuple[int, int, float]]:
    """Returns (held-out image, training image, likeness) for each held-out image that has a twin, the closest first."""
    known, others = ([_grey(sketch) for sketch in sketches] for _, sketches in (train, held_out))
    by_pixels = (_nearest(_coarse(known), _coarse(views), 1) for views in (others, [x[:, ::-1] for x in others]))
    best, runners_up = [], []
    for own, found in enumerate(zip(_nearest(train[0], held_out[0], _CANDIDATES), *by_pixels, strict=True)):
        candidates = set(np.concatenate(found).tolist())
        *rest, (likeness, twin) = sorted((_likeness(others[own], known[each]), each) for each in candidates)
        best.append((own, twin, likeness))
        runners_up.append(rest[-1][0] if rest else 0)
    # Images that all look alike, as small or plain ones do, must agree more closely to count as copies.
    least = np.clip(1 - (1 - np.median(runners_up)) / _TIMES_CLOSER, *_LEAST_LIKENESS)
    return sorted((pair for pair in best if pair[2] >= least), key=lambda pair: -pair[2])


def _grey(sketch: np.ndarray) -> np.ndarray:
    return sketch.astype(np.float32).reshape(SKETCH_SIDE, SKETCH_SIDE, -1).mean(2)


def _coarse(sketches: list[np.ndarray]) -> np.ndarray:
    """Returns the detail of each sketch at half its size, as a row."""
    halves = (cv2.resize(each, (SKETCH_SIDE // 2,) * 2, interpolation=cv2.INTER_AREA) for each in sketches)
    return np.stack([_detail(half).ravel() for half in halves])


def _likeness(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the correlation of two sketches' fine detail, with the second mirrored or not, and lined up."""
    best = 0.0
    for view in (second, np.ascontiguousarray(second[:, ::-1])):
        if _correlation(first, view) >= _LEAST_UNALIGNED:
            best = max(best, _correlation(_detail(first), _detail(view)), _aligned(first, view))
    return best


def _nearest(train: np.ndarray, held_out: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Yields for each held-out image the `count` training images whose centred rows are nearest by cosine."""
    centred = (each - train.mean(0) for each in (train, held_out))
    train, held_out = (each / (np.linalg.norm(each, axis=1, keepdims=True) + 1e-30) for each in centred)
    count = min(count, len(train))
    for start in range(0, len(held_out), _ROWS_AT_ONCE):
        yield from np.argpartition(-held_out[start : start + _ROWS_AT_ONCE] @ train.T, count - 1, axis=1)[:, :count]


def _aligned(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the correlation of the detail where the two overlap, after the affine map that lines them up best."""
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-3
    try:
        _, warp = cv2.findTransformECC(first, second, np.eye(2, 3, dtype=np.float32), cv2.MOTION_AFFINE, criteria)
    except cv2.error:  # The two have nothing in common to line up.
        return 0.0
    flags, size = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, (SKETCH_SIDE, SKETCH_SIDE)
    moved = cv2.warpAffine(second, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    inside = cv2.warpAffine(np.ones(size, np.float32), warp, size, flags=flags) > 0.99
    return _correlation(_detail(first)[inside], _detail(moved)[inside]) if inside.mean() > 0.6 else 0.0


def _detail(sketch: np.ndarray) -> np.ndarray:
    """Takes off the broad shapes, which different images of one kind of thing share."""
    return sketch - cv2.GaussianBlur(sketch, (0, 0), 1.0)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = (each.ravel() - each.mean() for each in (first, second))
    norms = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float(first @ second) / norms if norms > 1e-6 else 0.0
