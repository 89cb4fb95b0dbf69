"""What can be measured of the CUDA back end with no GPU: host time, start-up and memory traffic.

    python bench/training/emulated.py [host] [startup] [traffic]

Each figure comes from processes under tests/emulator/run. `make ptx` gives those of the machine code.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from contenders import DECAY, MOMENTUM, RATE, our_net
from nets import CASES

import flowlayers as fl

RUN = Path(__file__).resolve().parents[2] / "tests" / "emulator" / "run"
OPTIMIZER = fl.optim.SGD(RATE, momentum=MOMENTUM, weight_decay=DECAY)
KINDS = ("product", "map", "reduce", "gather")
ROUNDS = 9
SAMPLED_BLOCKS = 6
"""Of each launch. Addresses do not depend on values, so the other blocks need not run."""


def step_of(name: str, device: str, uploaded: bool = False) -> Callable[[], None]:
    case, random = CASES[name], np.random.default_rng(0)
    model = fl.Model(our_net(case), device=device, threads=1)
    batch = {"image": random.random((case.batch, *case.image), np.float32)}
    batch["label"] = random.integers(case.classes, size=case.batch)
    if uploaded:
        batch = model.device.uploader(batch, 1)(batch)

    def step() -> None:
        model.learn(batch)
        model.update(OPTIMIZER)

    return step


def time_host() -> None:
    for name, uploaded, cpu_steps in (("lenet", False, 40), ("resnet", True, 1)):
        steps = {(step_of(name, "cuda", uploaded), 1000): [], (step_of(name, "cpu"), cpu_steps): []}
        for _ in range(1 + ROUNDS):
            for (step, count), seconds in steps.items():
                start = time.perf_counter()
                for _ in range(count):
                    step()
                seconds.append((time.perf_counter() - start) / count)
        host, cpu = (statistics.median(seconds[1:]) for seconds in steps.values())
        print(f"{CASES[name].title}: {1e6 * host:.0f} µs on the host, 1/{cpu / host:.0f} of {1e3 * cpu:.1f} ms")


def first_step() -> None:
    step_of("lenet", "cuda")()


def one_resnet_step() -> None:
    from flowlayers.backends.cuda import self_check

    self_check.check = lambda device: None  # With only some of its blocks run, it would fail.
    step_of("resnet", "cuda")()


def emulate(function: str, dry: bool, **environment: object) -> None:
    command = [RUN, *(["--dry"] if dry else []), sys.executable, __file__, function]
    subprocess.run(command, env=os.environ | {name: str(value) for name, value in environment.items()}, check=True)


def host() -> None:
    emulate("time_host", dry=True)


def startup() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for title in ("a first process", "a second process"):
            before, start = {path: path.stat().st_mtime_ns for path in Path(cache).glob("cuda/*")}, time.perf_counter()
            emulate("first_step", dry=True, FLOWLAYERS_CACHE=cache)
            built = sum(before.get(path) != path.stat().st_mtime_ns for path in Path(cache).glob("cuda/*"))
            print(f"{title}: {time.perf_counter() - start:.1f} s to LeNet's first step, compiling {built} kernels")


def traffic() -> None:
    with tempfile.NamedTemporaryFile("r") as log:
        emulate("one_resnet_step", dry=False, EMULATOR_LOG=log.name, EMULATOR_BLOCKS=SAMPLED_BLOCKS)
        launches = [line for line in map(json.loads, log) if "kernel" in line]
    print(f"{CASES['resnet'].title}: {len(launches)} launches. Sectors moved over those needed, in all and at worst:")
    kinds = {kind: [line for line in launches if f"{kind}_kernel" in line["kernel"]] for kind in KINDS}
    # The first product is the first layer's, and the last its weights' gradient.
    kinds["the 3-channel layer's products"] = [kinds["product"].pop(0), kinds["product"].pop()]
    for kind, own in kinds.items():
        for moved, needed in (("loaded", "loads_need"), ("stored", "stores_need")):
            counted = [
                (line[moved], line[needed], max(1, line["blocks"] / SAMPLED_BLOCKS)) for line in own if line[needed]
            ]
            total = sum(a * scale for a, _, scale in counted) / sum(b * scale for _, b, scale in counted)
            print(f"  {kind}, {moved}: {total:.2f} and {max(a / b for a, b, _ in counted):.2f}")
        print(f"  {kind}: {sum(line['bank_conflicts'] for line in own)} bank conflicts")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("host", "startup", "traffic"):
        globals()[part]()
