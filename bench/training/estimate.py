"""An estimate, not a measurement, of data-parallel training on 64 ranks of one thread.

    python bench/training/estimate.py

Measured here: the time of a step on one rank's share, every message of a step, and the rate at which a core adds.
Assumed: each rank's network. A sum of b bytes over n ranks is taken to cost 2·log2(n) latencies and 2b(n - 1)/n bytes
sent, with b bytes added, and none of it to overlap the computing.
"""

import itertools
import math
import statistics
import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path
from typing import Any

import contenders
import numpy as np
from nets import CASES, Case

import flowlayers as fl
from flowlayers.distributed.in_process import in_one_process
from flowlayers.training.job import RunOptions, run_on

RANKS = 64
NETWORKS = {"10 Gbit/s, 30 µs": (10e9 / 8, 30e-6), "100 Gbit/s, 2 µs": (100e9 / 8, 2e-6)}
ROWS = (("cifar", 128), ("cifar", 3200), ("resnet", 256), ("resnet", 1024))
"""Nets and global batches."""


def messages(case: Case) -> list[int]:
    """The bytes of each collective call in one step of a Job that saves, on two ranks. A gather counts all 64."""
    shapes = {"image": np.zeros((2, *case.image), np.float32), "label": np.zeros(2, np.int64)}
    counted: list[list[int]] = []

    def work(ranks: Any) -> None:
        if ranks.leads:
            start_sum, gather = ranks.start_sum, ranks.gather
            ranks.start_sum = lambda array: (counted[-1].append(array.nbytes), start_sum(array))[1]
            ranks.gather = lambda value: (counted[-1].append(256 * RANKS), gather(value))[1]
        with tempfile.TemporaryDirectory() as folder:
            run_on(ranks, job, RunOptions(Path(folder), "cpu", 1, "float32", None, False, False, False, True))

    for steps in (1, 2):
        job = fl.Job(
            contenders.our_net(case),
            train=fl.data.Arrays(shapes, batch_size=2) | fl.parsers.Label(),
            optimizer=fl.optim.SGD(0),
            steps=steps,
        )
        counted.append([])
        in_one_process(2, work)
    return list((Counter(counted[1]) - Counter(counted[0])).elements())


def step_seconds(case: Case, *batches: int) -> list[float]:
    """The median for each size of batch. The sizes take turns."""
    model = fl.Model(contenders.our_net(case), device="cpu", threads=1)
    optimizer = fl.optim.SGD(contenders.RATE, momentum=contenders.MOMENTUM, weight_decay=contenders.DECAY)
    images = np.random.default_rng(0).random((max(batches), *case.image), np.float32)
    times: dict[int, list[float]] = {batch: [] for batch in batches}
    for _, batch in itertools.product(range(10 * case.steps), times):
        start = time.perf_counter()
        model.learn({"image": images[:batch], "label": np.zeros(batch, np.int64)})
        model.update(optimizer)
        times[batch].append(time.perf_counter() - start)
    return [statistics.median(times[batch][1:]) for batch in batches]


def main() -> None:
    array = np.zeros(2**22, np.float32)
    adding = array.nbytes / statistics.median(
        timeit.repeat(lambda: np.add(array, array, out=array), number=1, repeat=21)
    )
    print(f"| net | batch | a rank's step | messages of a step | {' | '.join(NETWORKS)} |\n|{' --- |' * 6}")
    for name, batch in ROWS:
        case = CASES[name]
        sizes, (share, usual) = messages(case), step_seconds(case, batch // RANKS, case.batch)
        alone = case.batch / usual
        cells = []
        for bandwidth, latency in NETWORKS.values():
            per_byte = 2 * (RANKS - 1) / RANKS / bandwidth + 1 / adding
            seconds = share + sum(2 * math.log2(RANKS) * latency + size * per_byte for size in sizes)
            cells.append(f"{batch / seconds / alone:.0f} times")
        traffic = f"{len(sizes)}, of {sum(sizes) / 1e6:.2f} MB"
        print(f"| {case.title.split(',')[0]} | {batch:,} | {share * 1e3:,.1f} ms | {traffic} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
