"""What vision transformers share: images as rows of tokens, position embeddings, attention and stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import PIL.Image

from flowlayers.backbones.builder import Builder
from flowlayers.backbones.config import Size
from flowlayers.errors import ModelFileError
from flowlayers.layers import Attention, Bias, Flatten, Multiply, Permute, Prepend, Reshape, SiLU, Slice
from flowlayers.tensor.shapes import Shape


def grid_of(size: Size, patch_weight: Shape) -> Size:
    """Returns the rows and columns of patches in an image of `size`."""
    if min(size) < (patch := patch_weight[2]):
        raise ModelFileError(f"needs a size of at least one patch, which is {patch} pixels")
    return size[0] // patch, size[1] // patch


def to_tokens(x: Any, grid: Size) -> Any:
    """Takes (N, C, rows, columns) to (N, rows·columns, C)."""
    # The Reshape refuses an image that has as many patches in another shape, to which the positions would not apply.
    return Permute((0, 2, 1))(Flatten(2)(Reshape((0, 0, 0, grid[1]))(x)))


def to_image(x: Any, grid: Size, skipped: int) -> Any:
    """Takes tokens back to (N, C, rows, columns), without the first `skipped`."""
    patches = Slice(points=(skipped,))(x)[1] if skipped else x
    return Permute((0, 3, 1, 2))(Reshape((0, *grid, -1))(patches))


def token(x: Any, index: int) -> Any:
    """Returns one token of each record, as (N, C)."""
    return Flatten()(Slice(points=(index, index + 1))(x)[1] if index else Slice(points=(1,))(x)[0])


def prepend(net: Builder, x: Any, name: str) -> Any:
    return net.layer(Prepend, f"{name}.prepend", net.shape(name)[0], weight=net.parameter(name))(x)


def add_positions(net: Builder, x: Any, name: str) -> Any:
    return net.layer(Bias, f"{name}.add", axes=-1, bias=net.parameter(name))(x)


def attention(net: Builder, x: Any, name: str, heads: int, qkv: str, out: str, has_qkv_bias: bool) -> Any:
    learned = {f"qkv_{key}": value for key, value in net.learned(f"{name}.{qkv}", has_qkv_bias).items()}
    learned |= {f"out_{key}": value for key, value in net.learned(f"{name}.{out}").items()}
    return net.layer(Attention, name, heads, **learned)(x)


def swiglu(x: Any) -> Any:
    """The first half of each token gates the second."""
    gate, value = Slice(2, axis=2)(x)
    return Multiply()(SiLU()(gate), value)


def encode(
    net: Builder,
    x: Any,
    names: Sequence[str],
    block: Callable[[Any, str], Any],
    norm: Callable[[Any], Any],
    grid: Size,
    skipped: int,
) -> Any:
    """Runs the blocks of these names, and then `norm`. Each quarter of them is a stage."""
    for quarter in range(4):
        for name in names[len(names) * quarter // 4 : len(names) * (quarter + 1) // 4]:
            x = block(x, name)
        x = norm(x) if quarter == 3 else x
        net.end_stage(to_image(x, grid, skipped))
    return x


def resample_positions(positions: np.ndarray, skipped: int, stated: Size | None, new: Size, antialias: bool) -> Any:
    """Takes embeddings (tokens, C) to the grid `new` by PyTorch's bicubic interpolation, but for the first `skipped`.

    Their own grid is the `stated` one if that fits, and otherwise square.
    """
    count = len(positions) - skipped
    old = stated if stated and math.prod(stated) == count else (math.isqrt(count),) * 2
    if math.prod(old) != count:
        raise ModelFileError(f"its {count} position embeddings fit neither its stated size nor a square")
    if old == new:
        return positions
    rows, columns = (_bicubic(before, after, antialias) for before, after in zip(old, new, strict=True))
    resampled = np.einsum("ih,jw,hwc->ijc", rows, columns, positions[skipped:].reshape(*old, -1), optimize=True)
    return np.concatenate([positions[:skipped], resampled.reshape(math.prod(new), -1)], dtype=np.float32)


def _bicubic(old: int, new: int, antialias: bool) -> np.ndarray:
    """Returns the matrix (new, old) that resizes one axis. PyTorch's filter is Pillow's, or else OpenCV's."""
    identity = np.eye(old, dtype=np.float32)
    if antialias:
        return np.asarray(PIL.Image.fromarray(identity).resize((old, new), PIL.Image.Resampling.BICUBIC), float)
    return cv2.resize(identity, (old, new), interpolation=cv2.INTER_CUBIC).astype(float)
