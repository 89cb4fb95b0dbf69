"""The demo: a sample of Fashion-MNIST, packed into LMDBs, streamed and learned."""

from __future__ import annotations

from pathlib import Path

import cv2

from flowlayers import data, layers, parsers
from flowlayers.layers.wiring import Input
from flowlayers.model.net import Net
from flowlayers.optim.optimizers import SGD
from flowlayers.optim.schedules import Cosine
from flowlayers.stream import Prefetch
from flowlayers.training.job import Job

SAMPLE = Path(__file__).parent / "fashion_sample"
CLASSES = ("T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "trainer", "bag", "ankle boot")


def pack_sample(folder: Path, overwrite: bool) -> Path:
    """Writes the LMDBs `train` and `test` into `folder`, and returns the path of a picture to try the model on."""
    train, test = data.train_test(SAMPLE, classes=CLASSES)
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in (("train", train), ("test", test)):
        data.write_lmdb(folder / name, source, overwrite=overwrite)
    picture = folder / "ankle-boot.png"
    picture.write_bytes(cv2.imencode(".png", test[0]["image"].reshape(28, 28))[1].tobytes())
    return picture


def build(folder: Path) -> Job:
    train, test = (
        source | parsers.Image(mean=73, std=90) | parsers.Label() | Prefetch()
        for source in data.train_test(folder, batch_size=50, shuffle=True)
    )
    x = Input("image", (1, 28, 28))
    for filters in (16, 32):
        x = layers.ReLU()(layers.Pooling("max", 2)(layers.Convolution(filters, kernel=5)(x)))
    x = layers.ReLU()(layers.InnerProduct(128)(x))
    net = Net(layers.SoftmaxLoss()(layers.InnerProduct(10, name="scores")(x), Input("label")))
    optimizer = SGD(0.03, momentum=0.9, weight_decay=1e-3, schedule=Cosine())
    return Job(net, train=train, test=test, optimizer=optimizer, epochs=10, log_every=train.steps_per_epoch)
