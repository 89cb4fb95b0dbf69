"""MixUp (Zhang and others, 2018) and CutMix (Yun and others, 2019)."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numba import njit

from flowlayers.checks import finite
from flowlayers.errors import SettingError
from flowlayers.stream.interfaces import Context, Parser, Transform
from flowlayers.stream.rows import Rows, stack
from flowlayers.stream.worker import check_stopped

_IS_MIXED, _IS_CUT, _SHARE, _CENTRE = 0, 1, slice(2, 4), slice(4, 6)
"""The columns of a record's random numbers."""


@dataclass(frozen=True)
class MixUp(Parser):
    """Mixes each image with its neighbour's in the epoch's order, and their labels in the same proportion.

    alpha: MixUp gives λ·own + (1 - λ)·neighbour, with λ drawn for each record from Beta(alpha, alpha).
    cutmix_alpha: CutMix instead pastes a box of the neighbour, of a share 1 - λ before it is clipped at the edges. If
        both alphas are above 0, each record gets one of the two, with equal chances.
    probability: the chance that a record is mixed at all.
    field: the field of (N, C, H, W) images, of float32 or uint8.
    label: the field of targets, such as `Label(one_hot=classes)` gives. It becomes float32.

    The records at places 2k and 2k + 1 are neighbours. One whose neighbour is in another batch is not mixed.
    """

    alpha: float = 0.2
    _: KW_ONLY
    cutmix_alpha: float = 0
    probability: float = 1
    field: str = "image"
    label: str = "label"

    def __post_init__(self) -> None:
        alphas = finite("alpha", self.alpha), finite("cutmix_alpha", self.cutmix_alpha)
        if min(alphas) < 0 or max(alphas) == 0:
            raise SettingError(
                f"MixUp needs an alpha and a cutmix_alpha of 0 or more, and not both 0, but has {alphas}"
            )
        if not 0 <= finite("probability", self.probability) <= 1:
            raise SettingError(f"probability must be from 0 to 1, but is {self.probability!r}")

    def __transform__(self) -> Transform:
        signature = [self.field, self.label, *map(float, (self.alpha, self.cutmix_alpha, self.probability))]
        fields = {self.field: self.field, self.label: self.label}
        return Transform(self._parse, lambda: signature, fields, mixes_neighbours=True)

    def _parse(self, rows: Rows, context: Context) -> None:
        images, labels = self._inputs(rows)
        draws, places = context.uniform(_CENTRE.stop), context.places.tolist()
        row_at = {place: row for row, place in enumerate(places)}
        neighbours = np.array([row_at.get(place ^ 1, row) for row, place in enumerate(places)])
        is_mixed = (draws[:, _IS_MIXED] < self.probability) & (neighbours != np.arange(rows.count))
        is_cut = draws[:, _IS_CUT] < (0.5 if self.alpha and self.cutmix_alpha else bool(self.cutmix_alpha))
        alphas = np.where(is_cut, self.cutmix_alpha, self.alpha)
        shares = np.where(is_mixed, symmetric_beta(alphas, draws[:, _SHARE]), 1)

        # The output keeps the memory order of the input, so that blending is one flat loop.
        axes = (0, 1, 2, 3) if images[0].flags.c_contiguous else (0, 2, 3, 1)
        memory = np.ascontiguousarray(images.transpose(axes))
        mixed = context.buffers.empty(memory.shape, memory.dtype)
        flat, rounding = (rows.count, -1), np.float32(0.5 if images.dtype == np.uint8 else 0)
        blends = np.where(is_cut, 1, shares).astype(np.float32)
        _blend(memory.reshape(flat), neighbours, blends, rounding, mixed.reshape(flat))
        out = mixed.transpose(np.argsort(axes))
        for row in np.flatnonzero(is_mixed & is_cut).tolist():
            check_stopped()
            shares[row] = _paste_box(images[neighbours[row]], out[row], shares[row], draws[row, _CENTRE])

        weights = shares.reshape(-1, *[1] * (labels.ndim - 1))
        rows.fields[self.field] = out
        rows.fields[self.label] = (weights * labels + (1 - weights) * labels[neighbours]).astype(np.float32)

    def _inputs(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        for name in (self.field, self.label):
            if name not in rows.fields:
                raise SettingError(f"MixUp needs the field {name!r}, but the records have {list(rows.fields)}")
        images, labels = stack(rows.fields[self.field]), stack(rows.fields[self.label])
        if images.ndim != 4 or images.dtype not in (np.float32, np.uint8):
            raise SettingError(
                f"MixUp needs {self.field!r} as (N, C, H, W) of float32 or uint8, but it is {images.shape} of "
                f"{images.dtype}; put an Image with a size before it"
            )
        if labels.dtype.kind != "f":
            raise SettingError(
                f"MixUp needs {self.label!r} as floats of one shape, but it is {labels.shape} of {labels.dtype}; "
                "put Label(one_hot=classes) before it, or Array if the targets are not class numbers"
            )
        return images, labels


def symmetric_beta(alphas: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Turns each row of two uniform `draws` into a draw from Beta(alpha, alpha).

    Bailey's polar method gives Student's t with 2·alpha degrees of freedom, of which that is a function. Unlike NumPy's
    generators it takes a fixed number of draws, and will not change.
    """
    with np.errstate(over="ignore"):
        scaled_t = np.sqrt((1 - draws[:, 0]) ** (-1 / alphas) - 1) * np.cos(math.tau * draws[:, 1])
    return (1 + np.sin(np.arctan(scaled_t))) / 2


def _paste_box(source: np.ndarray, out: np.ndarray, share: float, centre: np.ndarray) -> float:
    """Copies CutMix's box between (C, H, W) images. Returns the share of `out` that is left as it was."""
    spans = []
    for side, draw in zip(out.shape[1:], centre, strict=True):
        middle, half = int(draw * side), int(side * math.sqrt(1 - share) / 2)
        spans.append(slice(max(middle - half, 0), middle + half))
    box = source[:, spans[0], spans[1]]
    out[:, spans[0], spans[1]] = box
    return 1 - box.size / out.size


@njit(cache=True, nogil=True)
def _blend(images: np.ndarray, neighbours: np.ndarray, shares: np.ndarray, rounding: float, out: np.ndarray) -> None:
    for row in range(len(images)):
        own, other, target = images[row], images[neighbours[row]], out[row]
        share, rest = shares[row], np.float32(1) - shares[row]
        if rest == 0:
            for i in range(len(own)):
                target[i] = own[i]
        else:
            for i in range(len(own)):
                target[i] = share * np.float32(own[i]) + rest * np.float32(other[i]) + rounding
