"""Convolution and its two gradients, each as one matrix product over windows that are never copied."""

from __future__ import annotations

from dataclasses import dataclass

from flowlayers.compiler import winograd
from flowlayers.compiler.program import Program
from flowlayers.tensor.pixels import zero_padded
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor

Pair = tuple[int, int]


@dataclass(frozen=True)
class Windows:
    """Where a kernel is laid over images (N, C, H, W). Weights are (F, C / groups, kernel height, kernel width).

    In the products: n image, g group, c channel and f filter within the group, h and w position, i and j tap.
    """

    kernel: Pair
    stride: Pair = (1, 1)
    pad: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def reach(self) -> Shape:
        return tuple(dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilation, strict=True))

    def count(self, size: Shape) -> Shape:
        """How many windows fit down and across an image, before its padding."""
        return tuple((size[k] + 2 * self.pad[k] - self.reach[k]) // self.stride[k] + 1 for k in (0, 1))

    def over(self, x: Tensor) -> Tensor:
        """The windows of images, as a view with axes nhwgijc."""
        return self._of(zero_padded(x, self.pad[0], self.pad[0], self.pad[1], self.pad[1]))

    def _of(self, padded: Tensor) -> Tensor:
        images, channels, height, width = padded.shape
        image, channel, row, column = padded.stored().strides
        count = self.count((height - 2 * self.pad[0], width - 2 * self.pad[1]))
        share = channels // self.groups
        positions = (row * self.stride[0], column * self.stride[1])
        taps = (row * self.dilation[0], column * self.dilation[1])
        shape = (images, *count, self.groups, *self.kernel, share)
        return padded.strided(shape, (image, *positions, channel * share, *taps, channel))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        size = self.count(x.shape[2:])
        if self._winograd_pays(x, weight.shape[0], size):
            return winograd.convolve(x, weight, self.pad, bias)
        weight = self._by_group(weight)
        if x.program.weights_are_steady and not x.program.device.weights_channels_last:
            # Done once, this spares each batch the gathering of the weights.
            weight = x.program.tensor(weight.dense((0, 3, 4, 2, 1)))
        return _images(x.program.einsum("nhwgijc,gfcij->nhwgf", self.over(x), weight, bias=bias))

    def weight_gradient(self, x: Tensor, dy: Tensor) -> Tensor:
        if self._winograd_pays(x, dy.shape[1], dy.shape[2:]):
            return winograd.weight_gradient(x, dy, self.pad, self.kernel[0])
        if dy.program.device.weights_channels_last:
            gradient = dy.program.einsum("nhwgf,nhwgijc->gfijc", self.pixels(dy), self.over(x))
            return gradient.reshape(-1, *gradient.shape[2:]).transpose(0, 3, 1, 2)
        gradient = dy.program.einsum("nhwgijc,nhwgf->ijcgf", self.over(x), self.pixels(dy))
        return gradient.reshape(*gradient.shape[:3], -1).transpose(3, 2, 0, 1)

    def input_gradient(self, dy: Tensor, weight: Tensor, size: Shape) -> Tensor:
        """The gradient for images of (height, width) `size`. Call this first: it may choose where `dy` is stored."""
        margin = (self.reach[0] - 1 - self.pad[0], self.reach[1] - 1 - self.pad[1])
        shrinks = size[0] * size[1] > dy.program.device.max_padding_overhead * dy.shape[2] * dy.shape[3]
        if shrinks and self._winograd_pays(dy, weight.shape[1], dy.shape[2:]):
            return winograd.input_gradient(dy, weight, self.pad, size)
        # At stride 1 it is a convolution of dy with the flipped kernel, which writes each result once.
        if self.stride == (1, 1) and min(margin) >= 0 and not shrinks:
            if self._winograd_pays(dy, weight.shape[1], size):
                return winograd.convolve(dy, weight.transpose(1, 0, 2, 3)[:, :, ::-1, ::-1], margin, None)
            reverse = Windows(self.kernel, pad=margin, dilation=self.dilation, groups=self.groups)
            flipped = self._by_group(weight)[:, :, :, ::-1, ::-1]
            return _images(dy.program.einsum("nhwgijf,gfcij->nhwgc", reverse.over(dy), flipped))
        # Each window's share is added to the images, so nothing is multiplied by a zero. Windows are taken down the
        # columns, so that those in one register tile do not overlap.
        images, windows = self.blank(dy.program, (dy.shape[0], self.groups * weight.shape[1], *size))
        by_column = self.pixels(dy).transpose(0, 2, 1, 3, 4), self._by_group(weight)
        dy.program.einsum("nwhgf,gfcij->nwhgijc", *by_column, into=windows.transpose(0, 2, 1, 3, 4, 5, 6), add=True)
        return images

    def blank(self, program: Program, shape: Shape) -> tuple[Tensor, Tensor]:
        """Images of zeros, and their windows to add to."""
        (top, left), (height, width) = self.pad, shape[2:]
        padded = program.empty((*shape[:2], height + 2 * top, width + 2 * left))
        padded[:] = 0
        return padded[:, :, top : top + height, left : left + width], self._of(padded)

    def _winograd_pays(self, x: Tensor, filters: int, size: Shape) -> bool:
        """For an output of `size`."""
        plain = (self.stride, self.dilation, self.groups) == ((1, 1), (1, 1), 1)
        if not (plain and self.kernel in ((3, 3), (4, 4), (5, 5)) and x.program.device.suits_winograd):
            return False
        (images, channels), side = x.shape[:2], self.kernel[0]
        direct = side * side * channels * filters * (images * size[0] * size[1] / 16 + 1)
        return min(channels, filters) >= 16 and winograd.cycles(images, size, channels, filters, side) < direct

    def _by_group(self, weight: Tensor) -> Tensor:
        return weight.reshape(self.groups, -1, *weight.shape[1:])

    def pixels(self, y: Tensor) -> Tensor:
        """Outputs (N, F, H, W) as a view with axes nhwgf."""
        return y.transpose(0, 2, 3, 1).reshape(y.shape[0], *y.shape[2:], self.groups, -1)


def _images(pixels: Tensor) -> Tensor:
    return pixels.reshape(*pixels.shape[:3], -1).transpose(0, 3, 1, 2)
