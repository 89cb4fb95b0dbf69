"""Each contender is an endless generator: one step, then a yield."""

import io
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from nets import CASES, Case

RATE, MOMENTUM, DECAY = 1e-3, 0.9, 5e-4
SGEMM_SIDE = 2048


def our_net(case: Case) -> Any:
    import flowlayers as fl

    return fl.Net(fl.layers.SoftmaxLoss()(case.ours(fl.Input("image", case.image)), fl.Input("label", case.labels)))


def write_database(case: Case, path: str) -> None:
    import flowlayers as fl

    random, count = np.random.default_rng(0), max(256, 20 * case.batch)
    images = random.integers(256, size=(count, *case.image), dtype=np.uint8)
    fl.data.write_lmdb(path, fl.data.Arrays({"image": images, "label": random.integers(case.classes, size=count)}))


def our_batches(case: Case, database: str) -> Iterator[Any]:
    import flowlayers as fl

    if not case.streams:
        labels = np.random.default_rng(0).integers(case.classes, size=(case.batch, *case.labels))
        yield from itertools.repeat({"image": random_images(case), "label": labels})
    source = fl.data.Lmdb(database, batch_size=case.batch, shuffle=True, last_batch="drop")
    stream = source | fl.parsers.Image(scale=1 / 256) | fl.parsers.Label() | fl.Prefetch(depth=2)
    with stream.run(epochs=None, workers=1) as batches:
        yield from batches


def random_images(case: Case) -> np.ndarray:
    return np.random.default_rng(0).random((case.batch, *case.image), np.float32)


def flowlayers(name: str, threads: int, database: str) -> Iterator[None]:
    import flowlayers as fl

    case = CASES[name]
    model = fl.Model(our_net(case), device="cpu", threads=threads)
    optimizer = fl.optim.SGD(RATE, momentum=MOMENTUM, weight_decay=DECAY)
    for batch in our_batches(case, database):
        if case.trains:
            model.forward(batch)
            model.backward()
            model.update(optimizer)
        else:
            model.predict(batch)
        yield


def eager(name: str, threads: int, database: str, compiled: bool = False) -> Iterator[None]:
    import torch

    case = CASES[name]
    torch.set_num_threads(threads)
    return torch_steps(case.theirs().to(memory_format=torch.channels_last), case, case.batch, compiled)


def torch_steps(net: Any, case: Case, batch: int, compiled: bool) -> Iterator[None]:
    import torch

    optimizer = torch.optim.SGD(net.parameters(), RATE, momentum=MOMENTUM, weight_decay=DECAY, fused=True)
    images = torch.rand(batch, *case.image).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(case.classes, (batch, *case.labels))

    def loss_of(images: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(net(images), labels)

    loss_of = torch.compile(loss_of) if compiled else loss_of
    while True:
        optimizer.zero_grad()
        loss_of(images, labels).backward()
        optimizer.step()
        yield


def compiled(name: str, threads: int, database: str) -> Iterator[None]:
    return eager(name, threads, database, compiled=True)


def export_onnx(case: Case, batch: int) -> bytes:
    import torch

    file = io.BytesIO()
    example = torch.rand(batch, *case.image)
    torch.onnx.export(case.theirs().eval(), (example,), file, input_names=["image"], dynamo=False)
    return file.getvalue()


def onnx_runtime(name: str, threads: int, model: str) -> Iterator[None]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    runtime = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    images = random_images(CASES[name])
    while True:
        runtime.run(None, {"image": images})
        yield


def openvino(name: str, threads: int, model: str, streams: int = 1) -> Iterator[None]:
    """With several `streams`, each thread takes whole images of its own, and the model is for a batch of one."""
    sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would otherwise report its use to its makers.
    from openvino import AsyncInferQueue, Core

    settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": streams, "INFERENCE_PRECISION_HINT": "f32"}
    compiled, images = Core().compile_model(model, "CPU", settings), random_images(CASES[name])
    if streams == 1:
        request = compiled.create_infer_request()
        while True:
            request.infer(images, share_inputs=True, share_outputs=True)
            yield
    requests = AsyncInferQueue(compiled, 2 * streams)
    while True:
        for image in images:
            requests.start_async(image[None], share_inputs=True)
        requests.wait_all()
        yield


def openvino_streams(name: str, threads: int, model: str) -> Iterator[None]:
    return openvino(name, threads, model, streams=threads)


def sgemm(name: str, threads: int, database: str) -> Iterator[None]:
    from threadpoolctl import threadpool_limits

    a, b, product = np.random.default_rng(0).random((3, SGEMM_SIDE, SGEMM_SIDE), np.float32)
    with threadpool_limits(threads):
        while True:
            np.matmul(a, b, out=product)
            yield
