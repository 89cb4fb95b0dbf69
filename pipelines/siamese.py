"""Two towers with the same weights learn to tell whether two images show the same kind of thing.

    flowlayers train pipelines/siamese.py --data FOLDER

Half of the pairs are alike, so guessing has an accuracy of 50%. That of plain pixel distance is printed first.
"""

from typing import Any

import numpy as np

import flowlayers as fl


def pairs(source: fl.data.Source) -> fl.Stream:
    """Each record beside a partner: every second one of its own class, and the others of another."""
    labels, random = source.labels(), np.random.default_rng(0)
    alike = np.arange(len(labels)) % 2 == 0
    partners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        for wanted, pool in ((alike, labels == label), (~alike, labels != label)):
            chosen = wanted & (labels == label)
            partners[chosen] = random.choice(np.flatnonzero(pool), chosen.sum())
    flags = fl.data.Arrays({"alike": alike.astype(np.int64)})
    return (
        fl.data.Zip(source, {"partner": source.subset(partners), "alike": (flags, "alike")})
        | fl.parsers.Image(scale=1 / 256)
        | fl.parsers.Image(scale=1 / 256, field="partner")
        | fl.parsers.Label(field="alike")
        | fl.Prefetch()
    )


def build(data: str, epochs: int = 3) -> fl.Job:
    train, test = map(pairs, fl.data.train_test(data, batch_size=64, shuffle=True))
    print(f"pixel distance, at its best threshold: test accuracy {pixel_accuracy(test):.3f}")
    layers = [
        fl.layers.Convolution(16, kernel=5, name="conv1"),
        fl.layers.Pooling("max", kernel=2),
        fl.layers.ReLU(),
        fl.layers.Convolution(32, kernel=5, name="conv2"),
        fl.layers.Pooling("max", kernel=2),
        fl.layers.ReLU(),
        fl.layers.InnerProduct(128, name="hidden"),
        fl.layers.ReLU(),
        fl.layers.InnerProduct(16, name="embedding"),
    ]

    def tower(field: str) -> Any:
        x = fl.Input(field, (1, 28, 28))
        for layer in layers:  # Calling a layer a second time shares its parameters.
            x = layer(x)
        return x

    net = fl.Net(fl.layers.ContrastiveLoss(margin=1)(tower("image"), tower("partner"), fl.Input("alike")))
    optimizer = fl.optim.Adam(2e-3, schedule=fl.optim.Cosine())
    return fl.Job(net, train=train, test=test, optimizer=optimizer, epochs=epochs, log_every=500)


def pixel_accuracy(stream: fl.Stream) -> float:
    batches = list(stream.epoch(0))
    distances = np.concatenate([np.square(b["image"] - b["partner"]).sum(axis=(1, 2, 3)) for b in batches])
    alike = np.concatenate([b["alike"] for b in batches])[np.argsort(distances)]
    return float((np.cumsum(2 * alike - 1).max() + np.sum(alike == 0)) / len(alike))
