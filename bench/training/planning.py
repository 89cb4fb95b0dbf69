"""How the time to plan a training step grows with the number of layers.

    python bench/training/planning.py

It covers building the net, recording it, and every pass up to `allocate`. No kernel is compiled.
"""

import gc
import statistics
import time

import flowlayers as fl
from flowlayers.backends.opening import open_device
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import Plan, Request
from flowlayers.net.store import Store

L = fl.layers
ROUNDS = 7
BLOCKS = {
    "residual blocks": (4, lambda x: L.ReLU()(L.Add()(x, L.BatchNorm()(L.Convolution(8, 3, pad=1)(x))))),
    "convolutions": (2, lambda x: L.ReLU()(L.Convolution(8, 3, pad=1)(x))),
    "elementwise layers": (2, lambda x: L.Tanh()(L.Scale()(x))),
}
"""The number of layers in each kind of block, and the block."""


def seconds_to_plan(kind: str, layers: int) -> float:
    (size, block), x = BLOCKS[kind], fl.Input("x", (8, 8, 8))
    gc.collect()
    start = time.perf_counter()
    for _ in range(layers // size):
        x = block(x)
    store = Store(fl.Net(L.SumLoss()(x)), open_device("cpu", 1))
    plan = Plan(store, Request("train", (("x", (4, 8, 8, 8)),), reverse="backward"), Algorithm(), fuse=True)
    assert plan.allocation.operations
    return time.perf_counter() - start


if __name__ == "__main__":
    for kind in BLOCKS:
        rounds = [(seconds_to_plan(kind, 100), seconds_to_plan(kind, 1000)) for _ in range(ROUNDS)]
        short, long = map(statistics.median, zip(*rounds, strict=True))
        print(f"{kind}: {short:.2f} s for 100 layers, and {long:.2f} s for 1,000, which is {long / short:.1f} times")
