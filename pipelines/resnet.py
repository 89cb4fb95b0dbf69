"""A small residual net with BatchNorm.

flowlayers train pipelines/resnet.py --data FOLDER
"""

from typing import Any

import flowlayers as fl


def unit(x: Any, filters: int, pool: bool = False) -> Any:
    x = fl.layers.Convolution(filters, kernel=3, pad=1, weight=fl.Parameter(fl.init.Msra()), bias=False)(x)
    if pool:
        x = fl.layers.Pooling("max", kernel=2)(x)
    x = fl.layers.BatchNorm(weight=fl.Parameter(decay=0), bias=fl.Parameter(decay=0))(x)
    return fl.layers.ReLU()(x)


def residual(x: Any, filters: int) -> Any:
    return fl.layers.Add()(x, unit(unit(x, filters), filters))


def build(data: str, width: int = 32, epochs: int = 10) -> fl.Job:
    train, test = fl.data.train_test(data, batch_size=128, shuffle=True, last_batch="drop")
    augment = fl.parsers.Image(size=28, crop="padded", padding=1, mirror=True, mean=73, std=90)

    x = unit(fl.Input("image", (1, 28, 28)), width, pool=True)
    x = residual(x, width)
    x = residual(unit(x, 2 * width, pool=True), 2 * width)
    x = unit(x, 4 * width)
    scores = fl.layers.InnerProduct(10, name="scores")(fl.layers.Pooling("average", "global")(x))

    return fl.Job(
        fl.Net(fl.layers.SoftmaxLoss(smoothing=0.1)(scores, fl.Input("label"))),
        train=train | augment | fl.parsers.Label() | fl.Prefetch(),
        test=test | fl.parsers.Image(mean=73, std=90) | fl.parsers.Label() | fl.Prefetch(),
        optimizer=fl.optim.Nesterov(0.2, weight_decay=5e-4, schedule=fl.optim.WarmUp(400, fl.optim.Polynomial())),
        epochs=epochs,
        log_every=468,
    )
