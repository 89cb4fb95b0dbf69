"""Everything that needs a GPU: the checks, and then speed beside PyTorch with cuDNN.

    python bench/training/gpu.py [--caffe ../shared/data/caffe] [--out FILE] [PART...]

Each part runs in processes of its own with a time limit that allows for compiling, so a failure or a hang costs only
that part. Its row is printed, and added to `--out`, as soon as it ends. Under tests/emulator/run the sizes are tiny
and PyTorch is on the CPU: that exercises this script, and its figures mean nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from flowlayers.threads import available_cpus

ROOT = Path(__file__).resolve().parents[2]
OTHER_TESTS = ("tests/cuda/test_kernels.py", "tests/cuda/test_uploading.py", "tests/training/test_optimizers.py")
EMULATED = "EMULATOR_DRY" in os.environ


def run_together(commands: list[list[str]], seconds: float) -> tuple[bool, str]:
    """Whether all succeeded in time, and the last line of each."""
    deadline, lines, passed = time.monotonic() + seconds, [], True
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
                lines.append(f"stopped after {seconds:.0f} s")
            if child.wait():
                passed = False
                print(log.read_text()[-4000:], file=sys.stderr)
    return passed, "; ".join(lines)


def property_commands() -> list[list[str]]:
    """Compiling takes most of the time, so the layers are shared out among the CPUs."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    listed = subprocess.run(
        [*pytest, "--collect-only", "tests/layers/test_every_layer.py"], cwd=ROOT, capture_output=True, text=True
    )
    tests = [line for line in listed.stdout.splitlines() if "::" in line and (not EMULATED or "[ReLU]" in line)]
    if not tests:  # Run as it is, it shows why.
        return [[*pytest, "tests/layers/test_every_layer.py"]]
    shards = min(len(tests), max(1, available_cpus() - 1))
    others = [] if EMULATED else [[*pytest, path] for path in OTHER_TESTS]
    return [[*pytest, *tests[shard::shards]] for shard in range(shards)] + others


def parts(caffe: Path) -> dict[str, tuple[str, list[list[str]] | str, int]]:
    """For each part: its target, its commands or why it has none, and its seconds."""

    def row(*arguments: object) -> list[str]:
        return [sys.executable, str(Path(__file__).with_name("gpu_rows.py")), *map(str, arguments)]

    sanitizer = "the emulator has no device" if EMULATED else "compute-sanitizer is not on PATH"
    if not EMULATED and shutil.which("compute-sanitizer"):
        sanitizer = [
            ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *row("short_run")]
            for tool in ("memcheck", "racecheck", "synccheck")
        ]
    solvers = sorted(path.name.split(".")[0] for path in caffe.glob("runs/branches/*.losses.json"))
    recorded = [row("recorded", caffe.resolve(), solver) for solver in solvers]
    return {
        "device": ("its self-check passes", [row("versions")], 60),
        "short-run": ("the CPU's losses", [row("short_run")], 180),
        "properties": ("pass", property_commands(), 480),
        "caffe": ("within 1e-4", recorded or f"{caffe} has no recorded runs", 240),
        "sanitizer": ("no finding", sanitizer, 240),
        "lenet": ("3 times eager, 1.0 times graphs", [row("step", "lenet", "float32")], 120),
        "cifar": ("3 times eager, 1.0 times graphs", [row("step", "cifar", "float32")], 120),
        "resnet": ("0.8 times PyTorch at batch 256, both with tf32", [row("step", "resnet", "tf32")], 240),
        "bandwidth": ("75% of a copy", [row("bandwidth")], 120),
        "streaming": ("from an LMDB, 90% of resident data", [row("streaming")], 120),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--caffe", type=Path, default=ROOT.parent / "shared/data/caffe", help="Caffe's recorded runs")
    parser.add_argument("--out", type=Path, default=Path(os.devnull), help="a file to add each row to")
    parser.add_argument("names", metavar="PART", nargs="*", help="by default, all")
    options = parser.parse_args()
    os.environ["NUMBA_ENABLE_CUDASIM"] = "0"
    known, failed = parts(options.caffe), False
    if not set(options.names) <= set(known):
        parser.error(f"the parts are {', '.join(known)}")
    print("| part | target | ran | result |\n| --- | --- | --- | --- |")
    for name in options.names or known:
        target, commands, seconds = known[name]
        status, result = "skipped", commands
        if not isinstance(commands, str):
            passed, result = run_together(commands, seconds * (4 if EMULATED else 1))
            status, failed = "yes" if passed else "FAILED", failed or not passed
        with options.out.open("a") as file:
            for stream in (sys.stdout, file):
                print(f"| {name} | {target} | {status} | {result} |", file=stream, flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
