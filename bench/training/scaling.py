"""Data-parallel training on ranks of one thread, beside PyTorch's DistributedDataParallel on gloo.

    python bench/training/scaling.py [--case cifar] [--ranks 2] [--rounds 9]

The batch is global, so all contenders do the same work. Ours is a whole Job, streaming shuffled batches from an LMDB;
PyTorch has its batch in memory. "apart" is as many unconnected processes, each on one rank's share, of which the
slowest counts: no exchange can beat that on this machine. Each contender is started anew in each round, in turn.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import contenders
import numpy as np
from nets import CASES, Case

WARM_UP, STEPS = 10, 60
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))


def ours(case: Case, database: str, batch: int, ranks: int | None) -> float | None:
    import flowlayers as fl

    times: dict[int, float] = {}
    source = fl.data.Lmdb(database, batch_size=batch, shuffle=True, last_batch="drop")
    job = fl.Job(
        contenders.our_net(case),
        train=source | fl.parsers.Image(scale=1 / 256) | fl.parsers.Label() | fl.Prefetch(depth=2),
        optimizer=fl.optim.SGD(contenders.RATE, momentum=contenders.MOMENTUM, weight_decay=contenders.DECAY),
        steps=WARM_UP + STEPS,
        callbacks=[lambda progress: times.update({progress.step: time.perf_counter()})],
    )
    job.run(device="cpu", threads=1, ranks=ranks, quiet=True)
    return (times[WARM_UP + STEPS] - times[WARM_UP]) / STEPS if times else None


def pytorch(case: Case, folder: str, rank: int, ranks: int) -> float:
    import torch

    torch.set_num_threads(1)
    net = case.theirs().to(memory_format=torch.channels_last)
    if ranks > 1:
        torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=ranks, rank=rank)
        net = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True, static_graph=True)
    steps = contenders.torch_steps(net, case, case.batch // ranks, os.environ["COMPILED"] == "1")
    for _ in range(WARM_UP):
        next(steps)
    start = time.perf_counter()
    for _ in range(STEPS // 2):
        next(steps)
    seconds = (time.perf_counter() - start) / (STEPS // 2)
    if ranks > 1:
        torch.distributed.destroy_process_group()
    return seconds


def exchange(case: Case) -> dict[str, float]:
    """Median seconds to sum one float over the ranks, and as many as the net has parameters."""
    from flowlayers.net.partition.summary import rewired
    from flowlayers.training.parallel.mpi import world

    ranks, found = world(), {}
    for title, floats in (
        ("latency", 1),
        ("gradients", sum(rewired(contenders.our_net(case), case.batch, 2)[1].buckets) // 4),
    ):
        array, times = np.zeros(floats, np.float32), []
        for _ in range(300):
            start = time.perf_counter()
            ranks.wait(ranks.start_sum(array))
            times.append(time.perf_counter() - start)
        found[title] = statistics.median(times)
    return found


def serve(kind: str, case: Case, folder: str, share: int) -> None:
    rank, ranks = int(os.environ.get("PMI_RANK", "0")), int(os.environ.get("PMI_SIZE", "1"))
    if kind == "pytorch":
        result: object = pytorch(case, folder, rank, ranks)
    elif kind == "exchange":
        result = exchange(case)
    else:
        result = ours(case, f"{folder}/lmdb", share, 1 if kind == "apart" else None)
    if result is not None:
        os.write(1, f"{json.dumps(result)}\n".encode())


def launch(kind: str, ranks: int, name: str, folder: str, share: int, compiled: bool = False) -> list:
    """What the ranks measured. They have as many cores as there are of them, for parsing too."""
    cores = set(sorted(os.sched_getaffinity(0))[:ranks])
    Path(folder, "meeting").unlink(missing_ok=True)
    command = [MPIEXEC, "-n", str(ranks), sys.executable, __file__, "--case", name, "--serve", kind, folder, str(share)]
    settings = os.environ | {"COMPILED": str(int(compiled)), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env=settings, preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", choices=[name for name, case in CASES.items() if case.trains], default="cifar")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    case, many = CASES[options.case], options.ranks
    if options.serve:
        return serve(options.serve[0], case, options.serve[1], int(options.serve[2]))

    entries = {("flowlayers", count): ("ours", case.batch, False) for count in (1, many)}
    entries["apart", many] = ("apart", case.batch // many, False)
    for title, compiled in () if options.no_peer else (("PyTorch eager", False), ("PyTorch compiled", True)):
        entries |= {(title, count): ("pytorch", case.batch, compiled) for count in (1, many)}
    times: dict[tuple[str, int], list[float]] = {key: [] for key in entries}
    with tempfile.TemporaryDirectory() as folder:
        contenders.write_database(case, f"{folder}/lmdb")
        for _ in range(options.rounds):
            for (title, count), (kind, share, compiled) in entries.items():
                times[title, count].append(max(launch(kind, count, options.case, folder, share, compiled)))
        sums = launch("exchange", many, options.case, folder, 0)[0]

    medians = {key: statistics.median(each) for key, each in times.items()}
    print(f"{case.title}, medians of {options.rounds} rounds\n")
    print(f"| contender | images/s on 1 rank | on {many} ranks | ratio | ratios of single rounds |\n|{' --- |' * 5}")
    for title in dict.fromkeys(title for title, _ in times):
        one = (title, 1) if (title, 1) in times else ("flowlayers", 1)
        ratios = np.divide(times[one], times[title, many])
        print(
            f"| {title} | {case.batch / medians[one]:,.0f} | {case.batch / medians[title, many]:,.0f} "
            f"| {medians[one] / medians[title, many]:.2f} | {ratios.min():.2f} to {ratios.max():.2f} |"
        )
    print(f"\nTo sum one float takes {sums['latency'] * 1e6:.0f} µs; all gradients, {sums['gradients'] * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
