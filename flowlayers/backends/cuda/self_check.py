"""Compares each kind of kernel with NumPy on the CPU, so that a failing card, driver or compiler is not trusted."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowlayers.compiler.device import Device
from flowlayers.compiler.passes import compile_graph
from flowlayers.compiler.views import channels_last
from flowlayers.errors import DeviceError
from flowlayers.tensor.graph import Tape
from flowlayers.tensor.image_ops import MaxPool, PixelMatrix
from flowlayers.tensor.tensor import output, placeholder


def check(device: Device) -> None:
    """The inputs are small whole numbers, so that tensor cores must give the same products as float32."""
    random = np.random.default_rng(0)
    pixels = random.integers(16, size=(4, 8, 6, 6), dtype=np.uint8)
    left, right = (random.integers(-8, 9, size=shape).astype(np.float64) for shape in ((300, 24), (36, 24)))
    view = device.array(pixels.shape, order=channels_last(4))
    upload = device.uploader({"pixels"}, 1) or dict
    device.write(view, upload({"pixels": pixels})["pixels"])

    def on_device(values: np.ndarray) -> Any:
        device.write(array := device.array(values.shape), values)
        return placeholder("", values.shape, array=array)

    pairs = [{2 * k: 1.0, 2 * k + 1: 1.0} for k in range(3)]
    with Tape() as tape:
        x, a, b = placeholder("", view.shape, array=view), on_device(left), on_device(right)
        pooled = x.apply(MaxPool(PixelMatrix.separable((6, 6), pairs, pairs))).item_of(0, (4, 8, 3, 3))
        cases = {
            "an upload": (x, pixels),
            "an elementwise formula": (np.exp(a / 8) * a + 1, np.exp(left / 8) * left + 1),
            "a sum": (a.sum(0), left.sum(0)),
            "a matrix product": (a @ b.T, left @ right.T),
            "pooling": (pooled, pixels.reshape(4, 8, 3, 2, 3, 2).max((3, 5))),
        }
        for name, (tensor, _) in cases.items():
            output(name, tensor)
    allocation = compile_graph(tape.graph(), device)
    (run,) = allocation.link()
    for way in ("launches", "a graph"):
        run()
        for name, result in allocation.program.outputs.items():
            if not np.allclose(device.read(result), cases[name][1], rtol=1e-5, atol=1e-5):
                raise DeviceError(f"it failed its self-check: {name} differs from the CPU's when run as {way}")
            if result is not view:
                device.write(result, np.nan)
