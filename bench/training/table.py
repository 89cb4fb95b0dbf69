"""Training beside PyTorch, and inference beside onnxruntime: the same nets and threads, in interleaved rounds.

    python bench/training/table.py [CASE...] [--threads N] [--rounds N]

Our time includes streaming shuffled batches from an LMDB. The peers have their batch in memory. Each contender runs in
a process of its own, which is idle while the others are timed. Memory is that process's peak, beside the leaner peer's.
"""

import argparse
import itertools
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import contenders
from nets import CASES, Case

from flowlayers.threads import available_cpus

Entry = tuple[Callable[[str, int, str], Iterator[None]], str, int]
"""A contender, its input file, and its steps in a round."""


def serve(entry: Entry, name: str, threads: int, pipe: Connection) -> None:
    contender, path, count = entry
    steps = contender(name, threads, path)
    for _ in range(3):
        next(steps)
    while pipe.recv():
        start = time.perf_counter()
        for _ in range(count):
            next(steps)
        seconds = (time.perf_counter() - start) / count
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        pipe.send((seconds, int(peak[1]) / 1024))
    steps.close()


def race(entries: dict[str, Entry], name: str, threads: int, rounds: int) -> dict[str, tuple[float, float]]:
    """The median seconds of a step, and the peak memory in MiB. A first round warms up, and is not counted."""
    context, pipes, children = multiprocessing.get_context("spawn"), {}, []
    for title, entry in entries.items():
        pipes[title], theirs = context.Pipe()
        children.append(context.Process(target=serve, args=(entry, name, threads, theirs)))
        children[-1].start()
        theirs.close()
    results: dict[str, list[tuple[float, float]]] = {title: [] for title in pipes}
    try:
        for _, (title, pipe) in itertools.product(range(rounds + 1), pipes.items()):
            pipe.send(True)
            results[title].append(pipe.recv())
            time.sleep(0.2)  # Threads that spin after their work must be asleep before the next is timed.
        for pipe in pipes.values():
            pipe.send(False)
    finally:
        for child in children:
            child.join(5)
            child.kill()
    return {title: (statistics.median(s for s, _ in each[1:]), each[-1][1]) for title, each in results.items()}


def entries_for(case: Case, folder: Path) -> dict[str, Entry]:
    contenders.write_database(case, database := str(folder / "lmdb"))
    entries: dict[str, Entry] = {
        "flowlayers": (contenders.flowlayers, database, case.steps),
        "sgemm": (contenders.sgemm, "", 2),
    }
    if case.trains:
        return entries | {
            "eager": (contenders.eager, "", case.steps),
            "compiled": (contenders.compiled, "", case.steps),
        }
    (folder / "net.onnx").write_bytes(contenders.export_onnx(case))
    return entries | {"onnxruntime": (contenders.onnx_runtime, str(folder / "net.onnx"), case.steps)}


def direct_flops(case: Case) -> int:
    """The multiplications and additions of a step's matrix products, done directly."""
    from flowlayers.compiler.device import MetaDevice
    from flowlayers.compiler.kernels import Product, flops
    from flowlayers.net.algorithms import Algorithm
    from flowlayers.net.plan import Plan, Request
    from flowlayers.net.store import Store

    shapes = (("image", (case.batch, *case.image)), ("label", (case.batch,)))
    request = Request("train", shapes, reverse="backward" if case.trains else None)
    plan = Plan(Store(contenders.our_net(case), MetaDevice()), request, Algorithm(), fuse=True)
    return sum(flops(operation) for operation in plan.allocation.operations.values() if isinstance(operation, Product))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--threads", type=int, default=available_cpus())
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        sys.exit(f"there is no case {unknown.pop()}")

    print(f"{options.threads} threads, medians of {options.rounds} rounds\n")
    print("| net | images/s | peers' images/s | against the faster | share of sgemm | peak MiB, ours and a peer's |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in options.cases or CASES:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            peers = race(entries_for(case, Path(folder)), name, options.threads, options.rounds)
        (seconds, peak), ceiling = peers.pop("flowlayers"), 2 * contenders.SGEMM_SIDE**3 / peers.pop("sgemm")[0]
        rates = ", ".join(
            f"{title} {case.batch / theirs:,.{int(case.batch / theirs < 100)}f}" for title, (theirs, _) in peers.items()
        )
        fastest, leanest = map(min, zip(*peers.values(), strict=True))
        share = f"{direct_flops(case) / seconds / ceiling:.0%} of {ceiling / 1e9:.0f} GFLOP/s"
        ours = f"{case.batch / seconds:,.{int(case.batch / seconds < 100)}f}"
        print(
            f"| {case.title} | {ours} | {rates} | {fastest / seconds:.2f} | {share} | {peak:,.0f} and {leanest:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
