"""The nets and batches that gpu.py's rows train on, and how their steps are timed."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from contenders import DECAY, MOMENTUM, RATE, our_net
from gpu_row import EMULATED
from nets import CASES, Case, chain

import flowlayers as fl
from flowlayers import layers

OPTIMIZER = fl.optim.SGD(RATE, momentum=MOMENTUM, weight_decay=DECAY)
RANDOM = np.random.default_rng(0)
WORKLOADS = {
    "lenet": (replace(CASES["lenet"], steps=500), "float32"),
    "cifar": (replace(CASES["cifar"], steps=500), "float32"),
    "resnet": (replace(CASES["resnet"], batch=256, steps=10), "tf32"),
    "mobilenet": (replace(CASES["mobilenet3:train8"], batch=256, steps=10), "tf32"),
}


def toy(image: Any) -> Any:
    return chain(image, layers.Convolution(2, 3), layers.ReLU(), layers.InnerProduct(2))


def torch_toy() -> Any:
    from torch import nn

    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))


def workload(name: str) -> tuple[Case, str]:
    """Returns a net with its batch size and steps in a round, and its precision. The emulator gets a tiny net."""
    case, precision = WORKLOADS[name]
    return Case("toy", (1, 4, 4), 2, 2, 2, toy, torch_toy) if EMULATED else case, precision


def records(case: Case, count: int) -> dict[str, np.ndarray]:
    return {
        "image": RANDOM.integers(256, size=(count, *case.image), dtype=np.uint8),
        "label": RANDOM.integers(case.classes, size=count),
    }


def model_on_bytes(case: Case, precision: str) -> fl.Model:
    """Returns a model that takes uint8 pixels, and scales them itself."""
    net = our_net(replace(case, ours=lambda image: case.ours(layers.Power(scale=1 / 256)(image))))
    return fl.Model(net, device="cuda", precision=precision)


def resident(model: fl.Model, batch: dict[str, np.ndarray]) -> Iterator[Any]:
    """Uploads a batch once, and repeats it."""
    return itertools.repeat(model.device.uploader(batch, 1)(batch))


def trainer(model: fl.Model, batches: Iterator[Any]) -> Callable[[], None]:
    def step() -> None:
        model.learn(next(batches))
        model.update(OPTIMIZER)

    return step


def medians(steps: dict[str, Callable[[], object]], count: int, wait: Callable[[], None]) -> dict[str, float]:
    """Returns the seconds of each step, from interleaved rounds of `count` after one that warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(2 if EMULATED else 6), steps.items()):
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        seconds[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}
