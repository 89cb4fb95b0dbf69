"""Everything that needs a GPU, in one run of under 8 minutes: the checks, and then speed beside PyTorch with cuDNN.

    python bench/training/gpu.py [--caffe ../shared/data/caffe] [--toy]

Each row runs in processes of its own with a time limit, so a failure or a hang costs only that row. `--toy` runs tiny
sizes in Numba's simulator, with PyTorch on the CPU: it exercises this script, and its figures mean nothing.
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
TOTAL_SECONDS = 460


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


def property_commands(toy: bool) -> list[list[str]]:
    """Compiling takes most of the time, so the layers are shared out among the CPUs."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    listed = subprocess.run(
        [*pytest, "--collect-only", "tests/layers/test_every_layer.py"], cwd=ROOT, capture_output=True, text=True
    )
    tests = [line for line in listed.stdout.splitlines() if "::" in line and (not toy or "[ReLU]" in line)]
    if not tests:  # Run as it is, it shows why.
        return [[*pytest, "tests/layers/test_every_layer.py"]]
    shards = min(len(tests), max(1, available_cpus() - 1))
    others = [] if toy else [[*pytest, "-k", "cuda", "tests/training", "tests/kernels/test_products.py"]]
    return [[*pytest, *tests[shard::shards]] for shard in range(shards)] + others


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--caffe", type=Path, default=ROOT.parent / "shared/data/caffe", help="Caffe's recorded runs")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    os.environ["NUMBA_ENABLE_CUDASIM"] = str(int(options.toy))
    deadline = time.monotonic() + TOTAL_SECONDS

    def row(*arguments: object) -> list[str]:
        return [sys.executable, str(Path(__file__).with_name("gpu_rows.py")), *map(str, arguments)]

    sanitizer = "the simulator has no device" if options.toy else "compute-sanitizer is not on PATH"
    if not options.toy and shutil.which("compute-sanitizer"):
        sanitizer = [
            ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *row("short_run")]
            for tool in ("memcheck", "racecheck")
        ]
    solvers = sorted(path.name.split(".")[0] for path in options.caffe.glob("runs/branches/*.losses.json"))
    recorded = [row("recorded", options.caffe.resolve(), solver) for solver in solvers]
    recorded = [row("toy_solver")] if options.toy else recorded
    rows = [
        ("device", "", [row("versions")], 15),
        ("layer properties", "pass", property_commands(options.toy), 130),
        ("Caffe's recorded runs", "within 1e-4", recorded or f"{options.caffe} has none", 55),
        ("a short run", "the CPU's losses", [row("short_run")], 30),
        ("compute-sanitizer", "no finding", sanitizer, 50),
        ("LeNet step", "2 times eager, 1.0 times graphs", [row("step", "lenet")], 35),
        ("CIFAR-10 step", "2 times eager, 1.0 times graphs", [row("step", "cifar")], 35),
        ("ResNet-18 step, batch 256", "0.8 times PyTorch", [row("step", "resnet")], 80),
        ("bandwidth", "75% of a copy", [row("bandwidth")], 30),
        ("training from an LMDB", "90% of resident data", [row("streaming")], 40),
    ]
    table, failed = ["| check | target | ran | result |", "| --- | --- | --- | --- |"], False
    for title, target, commands, seconds in rows:
        print(title, file=sys.stderr)
        status, result = "skipped", commands
        if not isinstance(commands, str):
            passed, result = run_together(
                commands, min(seconds * (4 if options.toy else 1), deadline - time.monotonic())
            )
            status, failed = "yes" if passed else "FAILED", failed or not passed
        table.append(f"| {title} | {target} | {status} | {result} |")
    print("\n".join(table))
    sys.exit(failed)


if __name__ == "__main__":
    main()
