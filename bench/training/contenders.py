"""Each contender is an endless generator: one step, then a yield."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from nets import CASES, Case

RATE, MOMENTUM, DECAY = 1e-3, 0.9, 5e-4
SGEMM_SIDE = 2048


def our_net(case: Case) -> Any:
    import flowlayers as fl

    return fl.Net(fl.layers.SoftmaxLoss()(case.ours(fl.Input("image", case.image)), fl.Input("label")))


def write_database(case: Case, path: str) -> None:
    import flowlayers as fl

    random, count = np.random.default_rng(0), max(256, 20 * case.batch)
    images = random.integers(256, size=(count, *case.image), dtype=np.uint8)
    fl.data.write_lmdb(path, fl.data.Arrays({"image": images, "label": random.integers(case.classes, size=count)}))


def flowlayers(name: str, threads: int, database: str) -> Iterator[None]:
    import flowlayers as fl

    case = CASES[name]
    model = fl.Model(our_net(case), device="cpu", threads=threads)
    optimizer = fl.optim.SGD(RATE, momentum=MOMENTUM, weight_decay=DECAY)
    source = fl.data.Lmdb(database, batch_size=case.batch, shuffle=True, last_batch="drop")
    stream = source | fl.parsers.Image(scale=1 / 256) | fl.parsers.Label() | fl.Prefetch(depth=2)
    with stream.run(epochs=None, workers=1) as batches:
        for batch in batches:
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
    labels = torch.randint(case.classes, (batch,))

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


def export_onnx(case: Case) -> bytes:
    import torch

    file = io.BytesIO()
    torch.onnx.export(
        case.theirs().eval(), (torch.rand(case.batch, *case.image),), file, input_names=["image"], dynamo=False
    )
    return file.getvalue()


def onnx_runtime(name: str, threads: int, model: str) -> Iterator[None]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    runtime = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    images = np.random.default_rng(0).random((CASES[name].batch, *CASES[name].image), np.float32)
    for _ in itertools.count():
        runtime.run(None, {"image": images})
        yield


def sgemm(name: str, threads: int, database: str) -> Iterator[None]:
    from threadpoolctl import threadpool_limits

    a, b, product = np.random.default_rng(0).random((3, SGEMM_SIDE, SGEMM_SIDE), np.float32)
    with threadpool_limits(threads):
        while True:
            np.matmul(a, b, out=product)
            yield
