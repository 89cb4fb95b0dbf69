"""A job with everything that has state: momentum, averages, dropout, BatchNorm, augmentation, and a falling rate."""

import os
import signal
import time

import numpy as np

import flowlayers as fl

L = fl.layers
RANK = int(os.environ.get("PMI_RANK", "0"))


def build(data=None, way="data", units=11, steps=20, fault=None, **settings):
    """Batches have 7 records and, at the end of an epoch, 1. So shares are uneven, and some are empty."""
    random = np.random.default_rng(int(fault == "other data" and RANK == 1))
    labels = np.arange(29) % 3
    images = np.clip(random.normal(100, 30, (29, 1, 8, 8)) + 25 * labels[:, None, None, None], 0, 255).astype(np.uint8)
    source = fl.data.Arrays({"image": images, "label": labels}, batch_size=7, shuffle=True, classes=["a", "b", "c"])
    train = source | fl.parsers.Image(6, crop="random", mirror=True, mean=125, std=40) | fl.parsers.Label()
    test = source | fl.parsers.Image(6, crop="center", mean=125, std=40) | fl.parsers.Label()

    dense = {"partition_dim": 1} if way == "hybrid" else {}
    x = L.Convolution(5, 3, bias=False, name="conv")(fl.Input("image", (1, 6, 6)))
    x = L.Dropout(0.1)(L.Pooling("max", 2)(L.ReLU()(L.BatchNorm(name="norm")(x))))
    x = L.Dropout(0.3, **dense)(L.Tanh(**dense)(L.InnerProduct(units, name="hidden", **dense)(x)))
    loss = L.SoftmaxLoss()(L.InnerProduct(3, name="scores", **dense)(x), fl.Input("label"))
    rate = 0.06 if fault == "other job" and RANK == 1 else 0.05
    usual = {
        "optimizer": fl.optim.SGD(rate, momentum=0.9, clip_norm=2, schedule=fl.optim.Cosine(final=0.1)),
        "average": fl.optim.Polyak(3, 2),
        "plateau": fl.optim.Plateau(0.7, window=2, threshold=0.05),
        "log_every": 1,
        "test_every": 8,
    }
    if fault in FAULTS:
        train |= fl.parsers.Map(FAULTS[fault]())
    net = fl.Net(loss, partition_dim=int(way == "feature"))
    return fl.Job(net, train=train, test=test, steps=steps, **usual | settings)


def after(records, action):
    """A parser that acts on rank 1, well past the first checkpoints."""
    seen = []

    def parse(record):
        seen.append(None)
        if RANK == 1 and len(seen) == records:
            action()
        return record

    return parse


def fail():
    raise OSError("the disk is on fire")


FAULTS = {
    "error": lambda: after(200, fail),
    "kill": lambda: after(200, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "terminate": lambda: after(200, lambda: os.kill(os.getpid(), signal.SIGTERM)),
    "hang": lambda: after(200, lambda: time.sleep(1000)),
    "none": lambda: after(200, time.time),
}
