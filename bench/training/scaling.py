"""Data-parallel training on ranks of one thread, beside PyTorch's DistributedDataParallel on gloo.

    python bench/training/scaling.py [--case cifar] [--ranks 2] [--rounds 31]

The batch is global, so all contenders do the same work, and n ranks are held to n cores. Ours is a whole Job, streaming
shuffled batches from an LMDB; PyTorch has its batch in memory. "No exchange" is as many unconnected processes, each on
one rank's share, of which the slowest counts. The contenders take turns, each suspended while the others are timed.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import contenders
import numpy as np
from nets import CASES, Case

MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
RANK, RANKS = int(os.environ.get("PMI_RANK", "0")), int(os.environ.get("PMI_SIZE", "1"))


def say(*words: float) -> None:
    os.write(1, f"{json.dumps(words)}\n".encode())


def ours(case: Case, folder: str, apart: bool, after_step: Callable[[], None]) -> None:
    import flowlayers as fl

    source = fl.data.Lmdb(f"{folder}/lmdb", batch_size=case.batch // RANKS**apart, shuffle=True, last_batch="drop")
    job = fl.Job(
        contenders.our_net(case),
        train=source | fl.parsers.Image(scale=1 / 256) | fl.parsers.Label() | fl.Prefetch(depth=2),
        optimizer=fl.optim.SGD(contenders.RATE, momentum=contenders.MOMENTUM, weight_decay=contenders.DECAY),
        steps=10**9,
        callbacks=[lambda progress: after_step()],
    )
    job.run(device="cpu", threads=1, ranks=1 if apart else None, quiet=True)


def pytorch(case: Case, folder: str, compiled: bool, after_step: Callable[[], None]) -> None:
    import torch

    torch.set_num_threads(1)
    net = case.theirs().to(memory_format=torch.channels_last)
    if RANKS > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{folder}/meet{compiled}", world_size=RANKS, rank=RANK)
        net = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True, static_graph=not compiled)
    for _ in contenders.torch_steps(net, case, case.batch // RANKS, compiled):
        after_step()


KINDS = {
    "flowlayers": (ours, False),
    "no exchange": (ours, True),
    "PyTorch DDP": (pytorch, False),
    "PyTorch DDP, compiled": (pytorch, True),
}


class Contender:
    """Ranks that train for ever, and tell the time after each step."""

    def __init__(self, kind: str, ranks: int, case: str, folder: str) -> None:
        command = [MPIEXEC, "-n", str(ranks), sys.executable, __file__, "--case", case, "--serve", kind, folder]
        cores = sorted(os.sched_getaffinity(0))[:ranks]
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, preexec_fn=lambda: os.sched_setaffinity(0, cores)
        )
        self._lines = map(json.loads, self._process.stdout)
        self._tellers = ranks if kind == "no exchange" else 1
        self._pids = [pid for (pid,) in itertools.islice((line for line in self._lines if len(line) == 1), ranks)]

    def seconds(self, steps: int) -> float:
        """For one step, as the mean of `steps`. The step that was suspended does not count."""
        self._send(signal.SIGCONT)
        start, times = time.monotonic(), [[] for _ in range(self._tellers)]
        while min(map(len, times)) <= steps:
            rank, when = next(self._lines)
            if when > start and rank < self._tellers:
                times[rank].append(when)
        self._send(signal.SIGSTOP)
        return max(each[steps] - each[0] for each in times) / steps

    def close(self) -> None:
        self._process.stdout.close()
        self._send(signal.SIGKILL)
        self._process.wait()

    def _send(self, number: int) -> None:
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", choices=[name for name, case in CASES.items() if case.trains], default="cifar")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    case, many = CASES[options.case], options.ranks
    if options.serve:
        say(os.getpid())
        train, variant = KINDS[options.serve[0]]
        return train(case, options.serve[1], variant, lambda: say(RANK, time.monotonic()))

    kinds, running = list(KINDS)[: 2 if options.no_peer else None], {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        contenders.write_database(case, f"{folder}/lmdb")
        for key in itertools.product(kinds, (1, many)):
            if key != ("no exchange", 1):
                running[key] = stack.enter_context(contextlib.closing(Contender(*key, options.case, folder)))
                running[key].seconds(5)
        rounds = [{key: each.seconds(case.steps) for key, each in running.items()} for _ in range(options.rounds)]

    print(f"{case.title}, medians of {options.rounds} rounds\n")
    print(f"| contender | images/s on 1 rank | on {many} ranks | ratio | middle half of the rounds |\n|{' --- |' * 5}")
    for kind in kinds:
        one, several = ([each.get((kind, n), each["flowlayers", 1]) for each in rounds] for n in (1, many))
        alone, together = (case.batch / statistics.median(seconds) for seconds in (one, several))
        low, high = np.percentile(np.divide(one, several), [25, 75])
        print(f"| {kind} | {alone:,.0f} | {together:,.0f} | {together / alone:.2f} | {low:.2f} to {high:.2f} |")


if __name__ == "__main__":
    main()
