"""The rows of gpu.py that pass or fail."""

import json
import os
import platform
import sys
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
from cuda.bindings import driver
from gpu_row import Unavailable
from gpu_workloads import OPTIMIZER, RANDOM
from nets import chain

import flowlayers as fl
from flowlayers import layers
from flowlayers.backends.cuda.driver import call
from flowlayers.backends.opening import open_device
from flowlayers.threads import available_cpus

TOLERANCE = 1e-4
PACKAGES = ("numpy", "numba", "numba-cuda", "cuda-bindings", "cuda-core", "torch", "nvidia-cudnn-cu13")


def versions() -> str:
    """Opens the card, which runs its self-check, and names it and the software."""
    card, cuda = open_device("cuda").card, call(driver.cuDriverGetVersion)
    facts = [
        f"{card.name} (compute capability {card.capability[0]}.{card.capability[1]}, {card.multiprocessors} SMs)",
        f"a driver for CUDA {cuda // 1000}.{cuda % 1000 // 10}",
        f"{available_cpus()} CPUs",
        f"Python {platform.python_version()}",
    ]
    for name in PACKAGES:
        installed = next(iter(metadata.distributions(name=name)), None)
        facts.append(f"{name} {installed.version}" if installed else f"no {name}")
    return ", ".join(facts)


def judged(differences: dict[str, float]) -> str:
    """Lists the differences, and fails with that list if one is too large or NaN."""
    listed = ", ".join(f"{name} {difference:.0e}" for name, difference in differences.items())
    if not all(difference <= TOLERANCE for difference in differences.values()):
        sys.exit(listed)
    return listed


def short_run() -> str:
    """Trains on the CPU and on the GPU, with a job that uses each kind of kernel, and uploads."""
    image, filters = (3, 15, 15), 70
    fields = {"image": RANDOM.integers(256, size=(5, *image), dtype=np.uint8), "label": RANDOM.integers(10, size=5)}
    stream = fl.data.Arrays(fields, batch_size=3) | fl.parsers.Image(dtype="uint8") | fl.parsers.Label()
    x = chain(fl.Input("image", image), layers.Power(scale=1 / 256), layers.Convolution(filters, 1), layers.ReLU())
    x = chain(x, layers.Convolution(filters, 3, 2, 1), layers.BatchNorm(), layers.Pooling("max", 2))
    x = chain(x, layers.Dropout(), layers.InnerProduct(10))
    job = fl.Job(fl.Net(layers.SoftmaxLoss()(x, fl.Input("label"))), train=stream, optimizer=OPTIMIZER, steps=3)
    on_cpu, on_gpu = (job.run(device=device, quiet=True).metrics["loss"] for device in ("cpu", "cuda"))
    return judged({"they differ by": abs(on_gpu - on_cpu)})


def recorded(folder: str) -> str:
    """Follows Caffe's recorded losses for each solver. They run in one process, since they share most kernels."""
    runs = Path(folder, "runs/branches")
    recordings = sorted(runs.glob("*.losses.json"))
    if not recordings:
        raise Unavailable(f"needs Caffe's recorded runs, and {runs} has none; see --caffe")
    for name in ("raw_lmdb", "raw_mean.binaryproto"):
        if not Path(folder, name).exists():
            raise Unavailable(f"needs {Path(folder, name)}")
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from flowlayers.tools.jobs import load_job
    from flowlayers.training.run_folder import read_metrics
    from tests.interop.writing import initial_weights

    os.chdir(folder)
    differences = {}
    for recording in recordings:
        solver, expected = recording.name.split(".")[0], json.loads(recording.read_text())
        with tempfile.TemporaryDirectory() as scratch:
            weights, out = initial_weights(runs, solver, Path(scratch)), Path(scratch, "run")
            job = load_job(str(runs / f"{solver}.prototxt"), weights=str(weights), steps=len(expected), log_every=1)
            replace(job, test=None, evaluate_at=None).run(out, device="cuda", quiet=True)
            losses = [line["loss"] for line in read_metrics(out)]
        differences[solver] = np.max([abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True)])
        print(solver, losses)
    return judged(differences)


def handover() -> str:
    """Checks that PyTorch and CuPy see an uploaded field's values, at the address that it was uploaded to."""
    images = RANDOM.random((8, 3, 5, 7), np.float32)
    field = open_device("cuda").uploader(["image"], 1)({"image": images})["image"]
    if not hasattr(field, "__dlpack__"):
        raise Unavailable("not implemented: an uploaded field has no __dlpack__")
    import cupy
    import torch

    tensor, array = torch.from_dlpack(field), cupy.from_dlpack(field)
    taken = {"PyTorch": (tensor.data_ptr(), tensor.cpu().numpy()), "CuPy": (array.data.ptr, array.get())}
    for library, (address, values) in taken.items():
        if address != field.slot.device.address:
            sys.exit(f"{library} was given a copy")
        if not np.array_equal(values, images):
            sys.exit(f"{library} sees other values")
    return "both see its values at its address"
