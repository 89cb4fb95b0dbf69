"""Times contenders in turn, each in a process of its own that is idle while the others run."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORKERS = 2
Epoch = Callable[[int], Iterable[tuple[int, ...]]]
"""Runs one epoch, and yields the shape of each batch of images."""


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="a Python with requirements.txt installed")
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "flowlayers-bench"))
    parser.add_argument("--rounds", type=int, default=5)
    return parser


def photo_options(description: str | None) -> argparse.ArgumentParser:
    parser = options(description)
    parser.add_argument("photos", help="class folders of JPEG photos, which are repeated to 3,072 records")
    parser.add_argument("--turbojpeg", help="the path of libturbojpeg 3, to time flowlayers with it too")
    parser.set_defaults(rounds=3)
    return parser


def serve(contenders: Mapping[str, Callable[..., Epoch]]) -> None:
    """The child's side: one epoch for each line read. It answers with the images, their shape and the seconds."""
    epoch = contenders[sys.argv[1]](*sys.argv[2:])
    for line in sys.stdin:
        start = time.perf_counter()
        shapes = list(epoch(int(line)))
        seconds = time.perf_counter() - start
        print("result", json.dumps([sum(shape[0] for shape in shapes), list(shapes[0][1:]), seconds]), flush=True)


def race(
    entries: Mapping[str, tuple[list[str], dict[str, str]]], rounds: int, work: list[object]
) -> dict[str, list[float]]:
    """Images a second in each round, after one that warms up. Every epoch must give `work`: [images, [C, H, W]]."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = {
        name: subprocess.Popen(command, env=os.environ | env, **pipes) for name, (command, env) in entries.items()
    }
    rates: dict[str, list[float]] = {name: [] for name in entries}
    try:
        for number in range(rounds + 1):
            for name, child in children.items():
                print(number, file=child.stdin, flush=True)
                line = next((line for line in child.stdout if line.startswith("result ")), None)
                if line is None:
                    sys.exit(f"{name} failed")
                *done, seconds = json.loads(line.removeprefix("result "))
                if done != work:
                    sys.exit(f"{name} gave {done}, not {work}")
                rates[name] += [done[0] / seconds] if number else []
                time.sleep(0.2)  # a loader that works ahead must finish before the next one is timed
    finally:
        for child in children.values():
            child.stdin.close()
            child.wait()
    return rates


def report(rates: Mapping[str, list[float]]) -> None:
    """Prints a table of medians, with ratios to the fastest peer."""
    best = max(statistics.median(each) for name, each in rates.items() if not name.startswith("flowlayers"))
    print("| loader | images/s, median | range | against the fastest peer |\n| --- | --- | --- | --- |")
    for name, each in rates.items():
        median = statistics.median(each)
        print(f"| {name} | {median:,.0f} | {min(each):,.0f} to {max(each):,.0f} | {median / best:.2f} |")
