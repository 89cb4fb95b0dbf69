"""Training beside PyTorch, and inference beside onnxruntime and OpenVINO, in interleaved rounds on the same threads.

    python bench/training/table.py [TABLE or CASE...] [--threads N] [--rounds N]

In the table "streamed", our time includes streaming shuffled batches from an LMDB. Otherwise all have their batch in
memory. Each contender runs in a process of its own, which is idle while the others are timed. Memory is its peak.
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
from nets import CASES, TABLES, Case

from flowlayers.threads import available_cpus

Entry = tuple[Callable[[str, int, str], Iterator[None]], str, int]
"""A contender, its input file, and its steps in a round."""

ROUND_SECONDS = 0.4
"""A round takes more steps until it has lasted this long."""


def serve(entry: Entry, name: str, threads: int, pipe: Connection) -> None:
    contender, path, count = entry
    steps = contender(name, threads, path)
    next(steps)
    pipe.send(None)
    while pipe.recv():
        start, taken = time.perf_counter(), 0
        while taken < count or time.perf_counter() - start < ROUND_SECONDS:
            next(steps)
            taken += 1
        seconds = (time.perf_counter() - start) / taken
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
        for pipe in pipes.values():
            pipe.recv()  # No round starts while a contender is still compiling.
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
    database = str(folder / "lmdb")
    if case.streams:
        contenders.write_database(case, database)
    entries: dict[str, Entry] = {
        "flowlayers": (contenders.flowlayers, database, case.steps),
        "sgemm": (contenders.sgemm, "", 1),
    }
    if case.trains:
        return entries | {
            "eager": (contenders.eager, "", case.steps),
            "compiled": (contenders.compiled, "", case.steps),
        }
    for batch in {1, case.batch}:
        (folder / f"{batch}.onnx").write_bytes(contenders.export_onnx(case, batch))
    entries["onnxruntime"] = contenders.onnx_runtime, str(folder / f"{case.batch}.onnx"), case.steps
    entries["OpenVINO"] = contenders.openvino, str(folder / f"{case.batch}.onnx"), case.steps
    if case.batch > 1:
        entries["OpenVINO streams"] = contenders.openvino_streams, str(folder / "1.onnx"), case.steps
    return entries


def direct_flops(case: Case) -> int:
    """The multiplications and additions of a step's matrix products, done directly."""
    from flowlayers.compiler.device import MetaDevice
    from flowlayers.compiler.kernels import Product, flops
    from flowlayers.net.algorithms import Algorithm
    from flowlayers.net.plan import Plan, Request
    from flowlayers.net.store import Store

    shapes = (("image", (case.batch, *case.image)), ("label", (case.batch, *case.labels)))
    request = Request("train", shapes, reverse="backward" if case.trains else None)
    plan = Plan(Store(contenders.our_net(case), MetaDevice()), request, Algorithm(), fuse=True)
    return sum(flops(operation) for operation in plan.allocation.operations.values() if isinstance(operation, Product))


def print_table(title: str, names: list[str], threads: int, rounds: int) -> None:
    ratios, ceilings = [], []
    for name in names:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            results = race(entries_for(case, Path(folder)), name, threads, rounds)
        ceilings.append(2 * contenders.SGEMM_SIDE**3 / results.pop("sgemm")[0])
        if not ratios:
            columns = [title, *results, "against the fastest", "share of sgemm", "peak MiB, in the same order"]
            print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns))
        (seconds, *others), peaks = zip(*results.values(), strict=True)
        ratios.append(min(others) / seconds)
        rates = [f"{case.batch / each:,.{int(case.batch / each < 100)}f}" for each in (seconds, *others)]
        share = direct_flops(case) / seconds / ceilings[-1]
        cells = [case.title, *rates, f"{ratios[-1]:.2f}", f"{share:.0%}", ", ".join(f"{peak:.0f}" for peak in peaks)]
        print("|", " | ".join(cells), "|", flush=True)
    mean, ceiling = statistics.geometric_mean(ratios), statistics.median(ceilings)
    print(f"\ngeometric mean {mean:.2f}, worst {min(ratios):.2f}; sgemm {ceiling / 1e9:.0f} GFLOP/s\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = f"a table, of {', '.join(TABLES)}; or one of its rows, such as lenet or vit:infer1; by default all"
    parser.add_argument("cases", nargs="*", metavar="CASE", help=choices)
    parser.add_argument("--threads", type=int, default=available_cpus())
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.cases) - {*CASES, *TABLES}:
        sys.exit(f"there is no case {unknown.pop()}")

    print(f"Images a second on {options.threads} threads, medians of {options.rounds} rounds\n")
    for title, table in TABLES.items():
        if names := [name for name in table if not options.cases or {name, title} & set(options.cases)]:
            print_table(title, names, options.threads, options.rounds)


if __name__ == "__main__":
    main()
