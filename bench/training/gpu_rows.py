"""The rows of gpu.py. `python gpu_rows.py FUNCTION [ARGUMENT...]` prints one, and fails if it is a check that fails."""

import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from contenders import DECAY, MOMENTUM, RATE, our_net
from nets import CASES, Case, chain

import flowlayers as fl
from flowlayers.backends.cuda.driver import Array, Stream
from flowlayers.backends.opening import open_device
from flowlayers.model.training_model import TrainingModel
from flowlayers.tools.jobs import load_job
from flowlayers.training.run_folder import read_metrics

TOY = "EMULATOR_DRY" in os.environ
OPTIMIZER = fl.optim.SGD(RATE, momentum=MOMENTUM, weight_decay=DECAY)
RANDOM = np.random.default_rng(0)
L = fl.layers


def toy_torch() -> Any:
    from torch import nn

    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))


def case_for(name: str) -> Case:
    if TOY:
        return Case(
            "toy", (1, 4, 4), 2, 2, 1, lambda x: chain(x, L.Convolution(2, 3), L.ReLU(), L.InnerProduct(2)), toy_torch
        )
    return replace(CASES[name], batch=256, steps=2) if name == "resnet" else replace(CASES[name], steps=100)


def records(case: Case, count: int) -> dict[str, np.ndarray]:
    return {
        "image": RANDOM.integers(256, size=(count, *case.image), dtype=np.uint8),
        "label": RANDOM.integers(case.classes, size=count),
    }


def medians(steps: dict[str, Callable[[], object]], count: int, wait: Callable[[], None]) -> dict[str, float]:
    """The seconds of each step, from interleaved rounds after one that warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(2 if TOY else 6), steps.items()):
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        seconds[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def trainer(model: fl.Model, batches: Any) -> Callable[[], None]:
    def step() -> None:
        model.learn(next(batches))
        model.update(OPTIMIZER)

    return step


def resident(model: fl.Model, batch: dict[str, np.ndarray]) -> Any:
    return itertools.repeat(model.device.uploader(batch, 1)(batch))


def versions() -> str:
    return ", ".join(
        [str(open_device("cuda")), *(f"{name} {metadata.version(name)}" for name in ("numba", "numba-cuda", "torch"))]
    )


def solver_losses(solver: str, device: str, steps: int, weights: str | None = None) -> list[float]:
    job = load_job(solver, weights=weights, steps=steps, log_every=1)
    with tempfile.TemporaryDirectory() as out:
        replace(job, test=None, evaluate_at=None).run(out, device=device, quiet=True)
        return [line["loss"] for line in read_metrics(Path(out))]


def compared(title: str, losses: list[float], expected: list[float]) -> str:
    np.testing.assert_allclose(losses, expected, atol=1e-4, rtol=0, equal_nan=False)
    return f"{title} {np.abs(np.subtract(losses, expected)).max():.0e}"


def recorded(folder: str, solver: str) -> str:
    os.chdir(folder)
    expected = json.loads(Path(f"runs/branches/{solver}.losses.json").read_text())
    losses = solver_losses(
        f"runs/branches/{solver}.prototxt", "cuda", len(expected), "runs/branches/initial.caffemodel"
    )
    return compared(solver, losses, expected)


def short_run() -> str:
    """A job that uses each kind of kernel, and uploads."""
    side, filters = 15, 70
    case = replace(case_for("lenet"), image=(3, side, side))
    stream = fl.data.Arrays(records(case, 5), batch_size=3) | fl.parsers.Image(dtype="uint8") | fl.parsers.Label()
    x = chain(fl.Input("image", case.image), L.Power(scale=1 / 256), L.Convolution(filters, 1), L.ReLU())
    x = chain(x, L.Convolution(filters, 3, 2, 1), L.BatchNorm(), L.Pooling("max", 2), L.Dropout(), L.InnerProduct(10))
    job = fl.Job(fl.Net(L.SoftmaxLoss()(x, fl.Input("label"))), train=stream, optimizer=OPTIMIZER, steps=3)
    on_cpu, on_gpu = (job.run(device=device, quiet=True).metrics["loss"] for device in ("cpu", "cuda"))
    return compared("they differ by", [on_gpu], [on_cpu])


def step(name: str, precision: str) -> str:
    import torch

    case, place = case_for(name), "cpu" if TOY else "cuda"
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    batch = records(case, case.batch)
    batch["image"] = batch["image"] / np.float32(256)
    net = case.theirs().to(place, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), RATE, momentum=MOMENTUM, weight_decay=DECAY, fused=True)
    images, labels = (torch.from_numpy(values).to(place) for values in batch.values())
    images = images.contiguous(memory_format=torch.channels_last)

    def eager() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()

    model = fl.Model(our_net(case), device="cuda", precision=precision)
    steps = {"ours": trainer(model, resident(model, batch)), "eager": eager}
    if not TOY:
        with torch.cuda.stream(torch.cuda.Stream()):  # A capture must be warmed up off the default stream.
            for _ in range(3):
                eager()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            eager()
        steps["graphs"] = graph.replay
    seconds = medians(steps, case.steps, model.device.wait if TOY else torch.cuda.synchronize)
    model.take_metrics()  # Fails if the loss was ever not finite.
    ours = seconds.pop("ours")
    return ", ".join(
        [f"{1e3 * ours:.3g} ms", *(f"{theirs / ours:.2g} times {title}" for title, theirs in seconds.items())]
    )


def bandwidth() -> str:
    """Forward passes, counted as the bytes that they could not do without moving."""
    shape = (2, 2, 2, 2) if TOY else (256, 64, 56, 56)
    batch = {"x": RANDOM.random(shape, np.float32), "label": RANDOM.integers(shape[1], size=(shape[0], *shape[2:]))}
    x, device = fl.Input("x", shape[1:]), open_device("cuda")
    layers = {"ReLU": (L.ReLU()(x), 2), "Pooling": (L.Pooling("max", 2)(x), 1.25), "BatchNorm": (L.BatchNorm()(x), 3)}
    layers["SoftmaxLoss"] = (L.SoftmaxLoss()(x, fl.Input("label", shape[2:])), 1)
    with device.card:
        stream, arrays = Stream(device.card), [Array.empty(device.card, batch["x"].size, np.float32) for _ in range(2)]
        copy = medians({"copy": lambda: stream.copy(*arrays)}, 10, stream.synchronize)["copy"] / 2
    shares = []
    for title, (output, passes) in layers.items():
        net = fl.Net(L.SumLoss()(output))  # Only what a loss needs is run.
        seconds = fl.Model(net, device=device, fuse=False).profile(batch, repeats=5).layers[net.nodes[0].name].forward
        shares.append(f"{title} {passes * copy / seconds:.0%}")
    return f"{', '.join(shares)} of {batch['x'].nbytes / copy / 1e9:.3g} GB/s"


def streaming() -> str:
    case = case_for("cifar")
    net = our_net(replace(case, ours=lambda image: case.ours(L.Power(scale=1 / 256)(image))))
    model = fl.Model(net, device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        fl.data.write_lmdb(f"{folder}/lmdb", fl.data.Arrays(records(case, 2 * case.steps * case.batch)))
        source = fl.data.Lmdb(f"{folder}/lmdb", batch_size=case.batch, shuffle=True)
        stream = source | fl.parsers.Image(dtype="uint8") | fl.parsers.Label() | fl.Prefetch(4)
        with TrainingModel.view(model).device_stream(stream).run(epochs=None) as batches:
            steps = {
                "streamed": trainer(model, iter(batches)),
                "resident": trainer(model, resident(model, records(case, case.batch))),
            }
            seconds = medians(steps, case.steps, model.device.wait)
    return f"{seconds['resident'] / seconds['streamed']:.0%} of {case.batch / seconds['resident']:,.0f} images/s"


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
