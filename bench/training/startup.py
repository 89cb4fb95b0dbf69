"""How long the command takes from launch: to its help, and to its first step with cold and with warm kernel caches.

It also times a script from launch to a pretrained backbone's first prediction, once the weights are downloaded.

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

COMMAND = ["-m", "flowlayers"]
BACKBONES = ("timm/resnet50.a1_in1k", "timm/efficientnet_b0.ra_in1k", "facebook/dinov2-small")
PREDICT = """
import sys, numpy as np, flowlayers as fl
fl.pretrained(sys.argv[1], size=224).predict({"image": np.zeros((1, 3, 224, 224), np.float32)})
print("predicted", flush=True)
"""
LENET = Path(__file__).resolve().parents[2] / "pipelines" / "lenet.py"


def seconds_until(words: str, arguments: list[object], cache: str) -> float:
    start, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes) as child:
        if not any(line.startswith(words) for line in child.stdout):
            sys.exit(f"python {arguments} never said {words!r}")
        seconds = time.perf_counter() - start
        child.communicate()
    return seconds


def main() -> None:
    data = sys.argv[1] if sys.argv[1:] else SAMPLE
    with tempfile.TemporaryDirectory() as folder:
        train = [*COMMAND, "train", LENET, "--data", data, "--steps", 1, "--out", folder, "--overwrite"]
        cold, *warm = (seconds_until("step 1 train", train, folder) for _ in range(6))
        helps = [seconds_until("Commands", [*COMMAND, "--help"], folder) for _ in range(5)]
    print(
        f"--help {statistics.median(helps):.2f} s; first step {cold:.1f} s cold, {statistics.median(warm):.1f} s warm"
    )
    for name in BACKBONES:
        subprocess.run([sys.executable, "-c", PREDICT, name], check=True, capture_output=True)
        with tempfile.TemporaryDirectory() as folder:
            cold, *warm = (seconds_until("predicted", ["-c", PREDICT, name], folder) for _ in range(6))
        print(f"{name}: first prediction {cold:.1f} s cold, {statistics.median(warm):.1f} s warm")


if __name__ == "__main__":
    main()
