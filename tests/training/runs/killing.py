"""Runs `flowlayers train --resume` into the folder given, and kills it 20 times. Prints what each kill found.

It forks each attempt from one warm process, since starting Python anew would take most of the time.
"""

import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

from tqdm import tqdm

from flowlayers.cli import main
from tests.training import job_file

STEPS, KILLS = 400, 20


def train(folder, *more):
    settings = [f"--set={pair}" for pair in ("units=4000", f"steps={STEPS}", "log_every=7", "test_every=30")]
    arguments = [job_file.__file__, *settings, "--device=cpu", "--threads=2", f"--out={folder}", *more]
    main(["train", *arguments], standalone_mode=False)


def drafts(folder):
    return set(folder.glob("checkpoints/.*"))


def last_step(folder):
    return max((int(path.name[5:13]) for path in folder.glob("checkpoints/step-*")), default=0)


def attempt(folder, step, in_a_save, delay):
    stale = drafts(folder)
    if (child := os.fork()) == 0:
        try:
            train(folder, "--resume", "--checkpoint-every=3")
        finally:
            os._exit(1)
    deadline = time.monotonic() + 120
    while last_step(folder) < step and time.monotonic() < deadline:
        time.sleep(0.001)
    time.sleep(delay)
    while time.monotonic() < deadline:
        # Frozen, it cannot finish its save between the look and the kill.
        os.kill(child, signal.SIGSTOP)
        _, status = os.waitpid(child, os.WUNTRACED)
        assert os.WIFSTOPPED(status), "the run ended before it was killed"
        if not in_a_save or drafts(folder) - stale:
            break
        os.kill(child, signal.SIGCONT)
        time.sleep(0.0002)
    os.kill(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    assert time.monotonic() < deadline, "the run made no progress"
    saving = bool(drafts(folder) - stale)
    return {"signal": os.WTERMSIG(status), "step": last_step(folder), "saving": saving}


if __name__ == "__main__":
    root, chance = Path(sys.argv[1]), random.Random(0)
    tqdm.set_lock(
        threading.RLock()
    )  # Its usual lock spans forks, so a child that died holding it would block the next.
    train(root / "whole")
    steps = [0, 0, *sorted(chance.sample(range(STEPS // 2), KILLS - 2))]
    kills = [attempt(root / "killed", step, k % 3 == 2, chance.uniform(0, 0.02)) for k, step in enumerate(steps)]
    train(root / "killed", "--resume", "--checkpoint-every=3")
    print(json.dumps(kills))
