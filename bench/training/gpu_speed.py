"""The rows of gpu.py that time kernels: a step beside PyTorch's, its profile, and memory bandwidth."""

from collections.abc import Callable

import numpy as np
from contenders import DECAY, MOMENTUM, RATE, our_net
from gpu_row import EMULATED, Unavailable
from gpu_workloads import RANDOM, medians, records, resident, trainer, workload
from nets import Case

import flowlayers as fl
from flowlayers import layers
from flowlayers.backends.cuda.driver import Array, Stream
from flowlayers.backends.opening import open_device


def float_batch(case: Case) -> dict[str, np.ndarray]:
    batch = records(case, case.batch)
    return batch | {"image": batch["image"] / np.float32(256)}


def torch_steps(case: Case, precision: str, batch: dict[str, np.ndarray]) -> dict[str, Callable[[], None]]:
    """Returns PyTorch's training step, eager and as a CUDA graph."""
    import torch

    if not EMULATED and not torch.cuda.is_available():
        raise Unavailable(f"needs PyTorch with CUDA, and {torch.__version__} finds no GPU")
    place = "cpu" if EMULATED else "cuda"
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    net = case.theirs().to(place, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), RATE, momentum=MOMENTUM, weight_decay=DECAY, fused=True)
    images = torch.from_numpy(batch["image"]).to(place, memory_format=torch.channels_last)
    labels = torch.from_numpy(batch["label"]).to(place)

    def eager() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()

    if EMULATED:
        return {"eager": eager}
    torch.cuda.synchronize()  # The side stream does not wait for the copies above.
    with torch.cuda.stream(torch.cuda.Stream()):  # A capture must be warmed up off the default stream.
        for _ in range(3):
            eager()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        eager()
    return {"eager": eager, "graphs": graph.replay}


def step(name: str) -> str:
    """Times a training step on a batch that is already on the device, on both sides."""
    import torch

    case, precision = workload(name)
    batch = float_batch(case)
    # PyTorch captures first: freeing any of our memory waits for the whole card, which a capture forbids.
    theirs = torch_steps(case, precision, batch)
    model = fl.Model(our_net(case), device="cuda", precision=precision)

    def wait() -> None:
        model.device.wait()
        if not EMULATED:
            torch.cuda.synchronize()

    seconds = medians({"ours": trainer(model, resident(model, batch)), **theirs}, case.steps, wait)
    model.take_metrics()  # Fails if the loss was ever not finite.
    ours = seconds.pop("ours")
    ratios = [f"{each / ours:.2f} times {title} ({1e3 * each:.3g} ms)" for title, each in seconds.items()]
    return ", ".join([f"{1e3 * ours:.3g} ms", *ratios])


def profile(name: str) -> str:
    """Prints each layer's time, and names the five slowest. Each time includes one launch's latency and one wait."""
    case, precision = workload(name)
    measured = fl.Model(our_net(case), device="cuda", precision=precision).profile(float_batch(case))
    print(measured)
    seconds = {layer: each.forward + each.backward for layer, each in measured.layers.items()}
    total, slowest = sum(seconds.values()), sorted(seconds, key=seconds.__getitem__, reverse=True)[:5]
    return f"{', '.join(f'{layer} {seconds[layer] / total:.0%}' for layer in slowest)} of {1e3 * total:.3g} ms"


def bandwidth() -> str:
    """Times forward passes, counted as the bytes that they could not do without moving.

    The input takes 0.8 GB, so that neither the cache nor the wait after each layer counts for much.
    """
    shape = (2, 2, 2, 2) if EMULATED else (1024, 64, 56, 56)
    batch = {"x": RANDOM.random(shape, np.float32), "label": RANDOM.integers(shape[1], size=(shape[0], *shape[2:]))}
    x, device = fl.Input("x", shape[1:]), open_device("cuda")
    outputs_and_passes = {
        "ReLU": (layers.ReLU()(x), 2),
        "Pooling": (layers.Pooling("max", 2)(x), 1.25),
        "BatchNorm": (layers.BatchNorm()(x), 3),
        "SoftmaxLoss": (layers.SoftmaxLoss()(x, fl.Input("label", shape[2:])), 1),
    }
    with device.card:
        stream, arrays = Stream(device.card), [Array.empty(device.card, batch["x"].size, np.float32) for _ in range(2)]
        one_pass = medians({"copy": lambda: stream.copy(*arrays)}, 10, stream.synchronize)["copy"] / 2
    shares = []
    for title, (output, passes) in outputs_and_passes.items():
        net = fl.Net(layers.SumLoss()(output))  # Only what a loss needs is run.
        seconds = fl.Model(net, device=device, fuse=False).profile(batch).layers[net.nodes[0].name].forward
        shares.append(f"{title} {passes * one_pass / seconds:.0%}")
    return f"{', '.join(shares)} of {batch['x'].nbytes / one_pass / 1e9:,.0f} GB/s"
