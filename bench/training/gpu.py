"""Everything that needs a GPU: the checks, and then speed beside PyTorch with cuDNN.

    python bench/training/gpu.py [--caffe ../shared/data/caffe] [--out FILE] [--log FILE] [PART...]

Each part runs in processes of its own with a time limit that allows for compiling, so a failure or a hang costs only
that part. Its row is printed, and added to `--out`, as soon as it ends. A part that lacks a package or data is skipped.
A check fails if it misses its target; a measurement only gives its figure. Under tests/emulator/run the sizes are tiny
and PyTorch is on the CPU: that exercises this script, and its figures mean nothing.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpu_row import EMULATED, SKIPPED, Unavailable

from flowlayers.threads import available_cpus

ROOT = Path(__file__).resolve().parents[2]
LAYER_TESTS = ("tests/layers/test_every_layer.py",)
KERNEL_TESTS = ("tests/cuda/test_kernels.py", "tests/cuda/test_uploading.py", "tests/training/test_optimizers.py")

Commands = list[list[str]]


class Part(NamedTuple):
    """`commands()` gives the processes to run side by side, or raises Unavailable. `limit` is in seconds."""

    target: str
    commands: Callable[[], Commands]
    limit: int


def run_together(commands: Commands, deadline: float) -> tuple[str, str, str]:
    """Returns "yes", "skipped" or "FAILED", the last line of each command, and all that they printed."""
    codes, lines, outputs = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        logs, children = [Path(folder, str(number)) for number in range(len(commands))], []
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                children.append(subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, process_group=0))
        for child, log in zip(children, logs, strict=True):
            try:
                child.wait(max(0, deadline - time.monotonic()))
                lines.append((log.read_text().strip().splitlines() or ["no output"])[-1])
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
                lines.append("stopped at its time limit")
            codes.append(child.wait())
            outputs.append(log.read_text())
    status = "FAILED" if set(codes) - {0, SKIPPED} else "skipped" if SKIPPED in codes else "yes"
    return status, "; ".join(lines), "".join(outputs)


def row_command(function: str, *arguments: object) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("gpu_row.py")), function, *map(str, arguments)]


def skip_if_module_is_missing(process: subprocess.CompletedProcess[str]) -> None:
    if missing := re.search(r"No module named '?(\w+)", process.stdout + process.stderr):
        raise Unavailable(f"needs the module {missing[1]}")


def pytest_commands(paths: tuple[str, ...], when_emulated: str) -> Commands:
    """Shares the tests out among the CPUs, since compiling takes most of the time. The emulator runs only a sample."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    listed = subprocess.run([*pytest, "--collect-only", *paths], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        skip_if_module_is_missing(listed)
        return [[*pytest, *paths]]  # Run as it is, it shows why.
    tests = [line for line in listed.stdout.splitlines() if line.startswith(paths) and "::" in line]
    if EMULATED:
        tests = [test for test in tests if when_emulated in test][:1]
    shards = min(len(tests), max(1, available_cpus() - 1))
    return [[*pytest, *tests[shard::shards]] for shard in range(shards)] or [[*pytest, *paths]]


def sanitizer_commands() -> Commands:
    if EMULATED or not shutil.which("compute-sanitizer"):
        raise Unavailable("needs a real GPU, and compute-sanitizer on PATH")
    # The sanitizer has the last line of its output, so the row inside could not name a missing module.
    imported = subprocess.run([sys.executable, "-c", "import flowlayers.data"], capture_output=True, text=True)
    skip_if_module_is_missing(imported)
    # The bindings probe the driver with calls that may fail. Our own calls raise their errors anyway.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
    short_run = row_command("gpu_checks.short_run")
    return [[*sanitizer, "--tool", tool, *short_run] for tool in ("memcheck", "racecheck", "synccheck")]


def parts(caffe: Path) -> dict[str, Part]:
    """The parts by name, in the order to run them when time is short."""

    def row(target: str, limit: int, function: str, *arguments: object) -> Part:
        return Part(target, lambda: [row_command(function, *arguments)], limit)

    small = "3 times eager, 1.0 times graphs"
    nets = ("lenet", "cifar", "resnet", "mobilenet")
    return {
        "device": row("its self-check passes", 90, "gpu_checks.versions"),
        "short-run": row("the CPU's losses", 240, "gpu_checks.short_run"),
        "properties": Part("pass", lambda: pytest_commands(LAYER_TESTS, "[ReLU]"), 540),
        "caffe": row("within 1e-4", 420, "gpu_checks.recorded", caffe.resolve()),
        "lenet": row(small, 180, "gpu_speed.step", "lenet"),
        "cifar": row(small, 240, "gpu_speed.step", "cifar"),
        "resnet": row("0.8 times PyTorch at batch 256, both with tf32", 420, "gpu_speed.step", "resnet"),
        "mobilenet": row("1.0 times PyTorch at batch 256, both with tf32", 540, "gpu_speed.step", "mobilenet"),
        "bandwidth": row("75% of a copy", 180, "gpu_speed.bandwidth"),
        "overlap": row("uploads run during compute", 360, "gpu_loading.overlap"),
        "streaming": row("from an LMDB, 90% of resident data", 240, "gpu_loading.streaming"),
        "jpeg": row("on 16 cores, 12 times one", 180, "gpu_loading.jpeg"),
        "sanitizer": Part("no finding", sanitizer_commands, 540),
        "kernels": Part("pass", lambda: pytest_commands(KERNEL_TESTS, "test_uploading"), 540),
        "handover": row("PyTorch and CuPy take a batch with no copy", 120, "gpu_checks.handover"),
        **{f"profile-{net}": row("the slowest layers", 420, "gpu_speed.profile", net) for net in nets},
    }


def append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(text, file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--caffe", type=Path, default=ROOT.parent / "shared/data/caffe", help="Caffe's recorded runs")
    parser.add_argument("--out", type=Path, default=Path(os.devnull), help="a file to add each row to")
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="a file to add each part's whole output to")
    parser.add_argument("names", metavar="PART", nargs="*", help="by default, all")
    options = parser.parse_args()
    os.environ.update(NUMBA_ENABLE_CUDASIM="0", PYTHONUNBUFFERED="1")
    known, failed = parts(options.caffe), False
    if not set(options.names) <= set(known):
        parser.error(f"the parts are {', '.join(known)}")
    print("| part | target | ran | seconds | result |\n| --- | --- | --- | --- | --- |", flush=True)
    for name in options.names or known:
        part, start = known[name], time.monotonic()
        try:
            status, result, output = run_together(part.commands(), start + part.limit)
        except Unavailable as reason:
            status, result, output = "skipped", str(reason), ""
        if status == "FAILED":
            failed = True
            print(output[-4000:], file=sys.stderr)
        line = f"| {name} | {part.target} | {status} | {time.monotonic() - start:.0f} of {part.limit} | {result} |"
        print(line, flush=True)
        append(options.out, line)
        append(options.log, f"== {name}\n{output}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
