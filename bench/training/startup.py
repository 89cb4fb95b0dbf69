"""How long the command takes from launch: to its help, and to its first step with cold and with warm kernel caches.

python bench/training/startup.py [FOLDER of IDX files]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from flowlayers.tools.demo import SAMPLE

COMMAND = [sys.executable, "-m", "flowlayers"]
LENET = Path(__file__).resolve().parents[2] / "pipelines" / "lenet.py"


def seconds_until(words: str, arguments: list[object], cache: str) -> float:
    start, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], env=environment, **pipes) as child:
        if not any(line.startswith(words) for line in child.stdout):
            sys.exit(f"flowlayers {arguments} never said {words!r}")
        seconds = time.perf_counter() - start
        child.communicate()
    return seconds


def main() -> None:
    data = sys.argv[1] if sys.argv[1:] else SAMPLE
    with tempfile.TemporaryDirectory() as folder:
        train = ["train", LENET, "--data", data, "--steps", 1, "--out", folder, "--overwrite"]
        cold, *warm = (seconds_until("step 1 train", train, folder) for _ in range(6))
        helps = [seconds_until("Commands", ["--help"], folder) for _ in range(5)]
    print(
        f"--help {statistics.median(helps):.2f} s; first step {cold:.1f} s cold, {statistics.median(warm):.1f} s warm"
    )


if __name__ == "__main__":
    main()
