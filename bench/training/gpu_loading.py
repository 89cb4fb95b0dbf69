"""The rows of gpu.py that time the way of data to the GPU: decoding, streaming and uploads."""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from gpu_row import EMULATED
from gpu_workloads import RANDOM, medians, model_on_bytes, records, resident, trainer, workload

import flowlayers as fl
from flowlayers.backends.cuda.driver import Card, Stream, call
from flowlayers.model.training_model import TrainingModel
from flowlayers.threads import available_cpus, cpu_numbers

Span = tuple[float, float]


def streaming() -> str:
    """Compares training from a raw LMDB with training on a batch that is already on the device."""
    case, precision = workload("cifar")
    steps = 4 * case.steps  # Each round starts with full queues, which must be a small part of it.
    with tempfile.TemporaryDirectory() as folder:
        fl.data.write_lmdb(f"{folder}/lmdb", fl.data.Arrays(records(case, case.steps * case.batch)))
        source = fl.data.Lmdb(f"{folder}/lmdb", batch_size=case.batch, shuffle=True)
        stream = source | fl.parsers.Image(dtype="uint8") | fl.parsers.Label() | fl.Prefetch(4)
        model = model_on_bytes(case, precision)
        with TrainingModel.view(model).device_stream(stream).run(epochs=None) as batches:
            trainers = {
                "streamed": trainer(model, iter(batches)),
                "resident": trainer(model, resident(model, records(case, case.batch))),
            }
            seconds = medians(trainers, steps, model.device.wait)
    share, rate = seconds["resident"] / seconds["streamed"], case.batch / seconds["resident"]
    return f"{share:.0%} of {rate:,.0f} images/s, with {available_cpus()} CPUs"


class Timeline:
    """Records when the GPU starts and ends each piece of work, by CUDA events that keep their time."""

    def __init__(self, card: Card, stream: Stream) -> None:
        self._card, self._events = card, dict[str, list[tuple[Any, Any]]]()
        with card:
            self._origin = self._record(stream)
            stream.synchronize()

    def timed(self, name: str, enqueue: Callable[..., None], stream: Stream) -> Callable[..., None]:
        """Returns `enqueue`, with an event before and after the work that it puts on `stream`."""
        pairs = self._events[name] = []

        def enqueue_between_events(*arguments: Any) -> None:
            start = self._record(stream)
            enqueue(*arguments)
            pairs.append((start, self._record(stream)))

        return enqueue_between_events

    def take(self, name: str) -> list[Span]:
        """Waits for the work since the last call, and returns its starts and ends in milliseconds."""
        with self._card:
            spans = [(self._time(start), self._time(end)) for start, end in self._events[name]]
        self._events[name].clear()
        return spans

    def _record(self, stream: Stream) -> Any:
        event = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DEFAULT)
        call(driver.cuEventRecord, event, stream.handle)
        return event

    def _time(self, event: Any) -> float:
        call(driver.cuEventSynchronize, event)
        return call(driver.cuEventElapsedTime, self._origin, event)


def share_covered(spans: list[Span], cover: list[Span]) -> float:
    """Returns the share of the time in `spans` that lies within `cover`, whose own spans must not overlap."""
    pairs = itertools.product(spans, cover)
    common = sum(max(0, min(end, until) - max(start, since)) for (start, end), (since, until) in pairs)
    return common / sum(end - start for start, end in spans)


def overlap() -> str:
    """Measures the share of the uploads' time during which ResNet-18's kernels run.

    As a control, it does the same for a loop that waits after each step, which should give 0%.
    """
    case, precision = workload("resnet")
    source = fl.data.Arrays(records(case, case.batch), batch_size=case.batch)
    model, depth = model_on_bytes(case, precision), 2
    device, uploader = model.device, model.device.uploader(model.net.inputs, depth)
    timeline, copying = Timeline(device.card, device._stream), uploader._stream
    copying.start_upload = timeline.timed("uploads", copying.start_upload, copying)
    # Events around a whole step would count its wait for the batch as compute. These enclose only the launches.
    device._start = timeline.timed("compute", device._start, device._stream)

    def train(prefetch: fl.Prefetch, steps: int, waits: bool) -> tuple[list[Span], list[Span]]:
        stream = source | fl.parsers.Image(dtype="uint8") | fl.parsers.Label() | prefetch
        with stream.run(epochs=steps) as batches:
            step = trainer(model, map(uploader, batches) if waits else iter(batches))
            for _ in range(steps):
                step()
                if waits:
                    device.wait()
        return timeline.take("uploads"), timeline.take("compute")

    train(fl.Prefetch(depth, upload=uploader), 8, waits=False)  # Compiles, and allocates the ring.
    uploads, compute = train(fl.Prefetch(depth, upload=uploader), 10 * case.steps, waits=False)
    control = share_covered(*train(fl.Prefetch(depth), case.steps, waits=True))
    busy = sum(end - start for start, end in compute) / (compute[-1][1] - compute[0][0])
    return (
        f"{share_covered(uploads, compute):.0%} of the uploads' time is during compute, "
        f"against {control:.0%} with a wait after each step; kernels run {busy:.0%} of the time"
    )


def write_photos(folder: Path, count: int) -> None:
    """Writes grainy pictures of ImageNet's usual size. All but the first 64 files are links to those."""
    import PIL.Image

    folder.mkdir()
    for number in range(count):
        if number >= 64:
            (folder / f"{number}.jpg").hardlink_to(folder / f"{number % 64}.jpg")
            continue
        smooth = PIL.Image.fromarray(RANDOM.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((500, 375))
        grainy = np.asarray(smooth) + RANDOM.normal(0, 10, (375, 500, 3))
        PIL.Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=95)


def jpeg_rate(folder: str, cpus: list[int]) -> float:
    """Returns the images a second that become normalised 224-pixel random crops. It needs a process of its own."""
    os.sched_setaffinity(0, cpus)  # The stream's threads inherit it, so the reader too is held to these CPUs.
    size, count = 32, (2 if EMULATED else 50) * len(cpus)
    parser = fl.parsers.Image(224, crop="random_resized", mirror=True, mean=128, std=64)
    stream = fl.data.Folder(folder, batch_size=size, shuffle=True) | parser | fl.parsers.Label() | fl.Prefetch(4)
    seconds = []
    with stream.run(epochs=None, workers=len(cpus)) as running:
        batches = iter(running)
        for _ in range(6):
            start = time.perf_counter()
            for _ in range(count):
                next(batches)
            seconds.append(time.perf_counter() - start)
    return size * count / statistics.median(seconds[1:])


def jpeg() -> str:
    """Compares JPEG loading on all CPUs with the same on one. It uses no GPU."""
    cpus, rates = sorted(cpu_numbers())[: available_cpus()], []
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder, "photos"), 128 if EMULATED else 16384)
        kilobytes = Path(folder, "photos/0.jpg").stat().st_size / 1000
        for chosen in (cpus[:1], cpus):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rates.append(process.submit(jpeg_rate, folder, chosen).result())
    one, every = rates
    return f"{every / one:.1f} times on {len(cpus)} CPUs: {every:,.0f} against {one:,.0f} files/s of {kilobytes:.0f} kB"
