"""The benchmark's nets, each for flowlayers and for PyTorch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from architectures import CLASSES, NETS


@dataclass(frozen=True)
class Case:
    title: str
    image: tuple[int, int, int]
    classes: int
    batch: int
    steps: int
    """In each round, at the least."""
    ours: Callable[[Any], Any]
    theirs: Callable[[], Any]
    trains: bool = True
    streams: bool = True
    """Whether our batches come from an LMDB. The peers always have theirs in memory."""
    labels: tuple[int, ...] = ()
    """The shape of one record's labels."""


def chain(x: Any, *layers: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def lenet(image: Any) -> Any:
    from flowlayers.layers import Convolution, InnerProduct, Pooling, ReLU

    x = chain(image, Convolution(20, 5), Pooling("max", 2), Convolution(50, 5), Pooling("max", 2))
    return chain(x, InnerProduct(500), ReLU(), InnerProduct(10))


def torch_lenet() -> Any:
    from torch import nn

    features = nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(800, 500), nn.ReLU(True), nn.Linear(500, 10))


def cifar(image: Any) -> Any:
    from flowlayers.layers import LRN, Convolution, InnerProduct, Pooling, ReLU

    x = chain(image, Convolution(32, 5, pad=2), Pooling("max", 3, 2), ReLU(), LRN(3, 5e-5))
    x = chain(x, Convolution(32, 5, pad=2), ReLU(), Pooling("average", 3, 2), LRN(3, 5e-5))
    return chain(x, Convolution(64, 5, pad=2), ReLU(), Pooling("average", 3, 2), InnerProduct(10))


def torch_cifar() -> Any:
    from torch import nn

    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5, padding=2), nn.MaxPool2d(3, 2), nn.ReLU(True), nn.LocalResponseNorm(3, 5e-5)),
        *(nn.Conv2d(32, 32, 5, padding=2), nn.ReLU(True), nn.AvgPool2d(3, 2), nn.LocalResponseNorm(3, 5e-5)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(True), nn.AvgPool2d(3, 2), nn.Flatten(), nn.Linear(576, 10)),
    )


STAGES = ((3, 32, False), (32, 64, True), (64, 128, True), (128, 128, False))


def plain(x: Any) -> Any:
    from flowlayers.layers import BatchNorm, Convolution, InnerProduct, Pooling, ReLU

    for _, filters, pools in STAGES:
        x = chain(x, Convolution(filters, 3, pad=1, bias=False), BatchNorm(), ReLU(), *[Pooling("max", 2)] * pools)
    return chain(x, Pooling("average", "global"), InnerProduct(10))


def torch_unit(channels: int, filters: int, kernel: int, stride: int = 1) -> Any:
    from torch import nn

    return nn.Sequential(nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(filters))


def torch_plain() -> Any:
    from torch import nn

    stages = [nn.Sequential(torch_unit(a, b, 3), nn.ReLU(True), *[nn.MaxPool2d(2)] * pools) for a, b, pools in STAGES]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def resnet(image: Any) -> Any:
    from flowlayers.layers import InnerProduct
    from flowlayers.tools.finetune import resnet18

    return InnerProduct(1000)(resnet18(image))


def torch_resnet() -> Any:
    from torch import nn

    class Block(nn.Module):
        def __init__(self, a: int, b: int) -> None:
            super().__init__()
            self.main = nn.Sequential(torch_unit(a, b, 3, b // a), nn.ReLU(True), torch_unit(b, b, 3))
            self.side = nn.Identity() if a == b else torch_unit(a, b, 1, 2)

        def forward(self, x: Any) -> Any:
            return self.main(x).add_(self.side(x)).relu_()

    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = torch_unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(
        *stem, *map(Block, widths, widths[1:]), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    )


def our_modern(name: str, image: Any) -> Any:
    from our_builder import Builder

    return NETS[name][1](Builder(), image)


def torch_modern(name: str) -> Any:
    from torch_builder import build

    return build(NETS[name][1], PHOTO)


def modern(name: str, batch: int, trains: bool) -> Case:
    classes, labels = (2, PHOTO[1:]) if name == "unet" else (CLASSES, ())
    builders = functools.partial(our_modern, name), functools.partial(torch_modern, name)
    return Case(NETS[name][0], PHOTO, classes, batch, 1, *builders, trains, streams=False, labels=labels)


PHOTO = (3, 224, 224)
TABLES = {
    "streamed": {
        "lenet": Case("LeNet, batch 64", (1, 28, 28), 10, 64, 80, lenet, torch_lenet),
        "cifar": Case("SINGA's CIFAR-10 net, batch 100", (3, 32, 32), 10, 100, 12, cifar, torch_cifar),
        "plain": Case("four 3x3 layers with BatchNorm, batch 64", (3, 32, 32), 10, 64, 5, plain, torch_plain),
        "resnet": Case("ResNet-18, batch 16", PHOTO, 1000, 16, 1, resnet, torch_resnet),
    },
    "train8": {f"{name}:train8": modern(name, 8, trains=True) for name in NETS},
    "infer1": {f"{name}:infer1": modern(name, 1, trains=False) for name in NETS},
    "infer32": {f"{name}:infer32": modern(name, 32, trains=False) for name in NETS},
}
CASES = {name: case for table in TABLES.values() for name, case in table.items()}
