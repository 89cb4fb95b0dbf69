"""A label for every pixel: items are pasted on a canvas, and a small U-shaped net says which is where.

    flowlayers train pipelines/segment.py --data FOLDER

The accuracy of two baselines is printed first.
"""

from typing import Any

import numpy as np

import flowlayers as fl

SIDE, BACKGROUND, INK = 48, 10, 0.1


def paste(batch: dict[str, np.ndarray], random: np.random.Generator) -> dict[str, np.ndarray]:
    """Each canvas gets its own record and the one before it, at random places."""
    count = len(batch["label"])
    canvases, masks = np.zeros((count, 1, SIDE, SIDE), np.float32), np.full((count, SIDE, SIDE), BACKGROUND)
    for row in range(count):
        for item in (row - 1, row):
            top, left = random.integers(SIDE - 27, size=2)
            pixels = batch["image"][item, 0]
            ink = pixels > INK
            canvases[row, 0, top : top + 28, left : left + 28][ink] = pixels[ink]
            masks[row, top : top + 28, left : left + 28][ink] = batch["label"][item]
    return {"image": canvases, "mask": masks}


def unit(x: Any, filters: int, stride: int = 1, dilation: int = 1) -> Any:
    x = fl.layers.Convolution(filters, kernel=3, stride=stride, pad=dilation, dilation=dilation, bias=False)(x)
    return fl.layers.ReLU()(fl.layers.BatchNorm()(x))


def build(data: str, steps: int = 1500) -> fl.Job:
    train, test = (
        source
        | fl.parsers.Image(scale=1 / 255)
        | fl.parsers.Label()
        | fl.parsers.Map(paste, per="batch", seeded=True)
        | fl.Prefetch()
        for source in fl.data.train_test(data, batch_size=32, shuffle=True)
    )
    shares = sum(np.bincount(batch["mask"].ravel(), minlength=11) for batch in test.epoch(0))
    shares = shares / np.sum(shares)
    print(f"all background: test accuracy {shares[BACKGROUND]:.3f}")
    print(f"the commonest class wherever there is ink: {shares[BACKGROUND] + shares[:BACKGROUND].max():.3f}")

    fine = unit(fl.Input("image", (1, SIDE, SIDE)), 8)
    middle = unit(fine, 16, stride=2)
    x = unit(unit(unit(middle, 48, stride=2), 48), 48, dilation=2)
    x = fl.layers.Deconvolution(16, kernel=2, stride=2)(x)
    x = unit(fl.layers.Add()(x, middle), 16)
    x = fl.layers.Concat()(fl.layers.Upsample(2, "bilinear")(x), fine)
    scores = fl.layers.InnerProduct(11, per_pixel=True, name="scores")(x)
    net = fl.Net(fl.layers.SoftmaxLoss()(scores, fl.Input("mask", (SIDE, SIDE))))
    optimizer = fl.optim.Adam(1e-2, schedule=fl.optim.WarmUp(50, fl.optim.Cosine()))
    return fl.Job(net, train=train, test=test, optimizer=optimizer, steps=steps, log_every=250)
