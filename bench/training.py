"""LeNet training beside PyTorch with channels_last: the same net, update and threads, in interleaved rounds.

    python bench/training.py [--threads N] [--rounds N] [--steps N]

Our time includes streaming shuffled batches from an LMDB. PyTorch has its batch in memory. Each runs in a process of
its own, which is idle while the other is timed.
"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from flowlayers.threads import available_cpus

BATCH = 64
LENET = Path(__file__).resolve().parents[1] / "pipelines" / "lenet.py"


def flowlayers_steps(data: str, threads: int) -> Iterator[float]:
    import flowlayers as fl
    from flowlayers.tools.jobs import load_job

    job = load_job(str(LENET), data, {"batch_size": BATCH})
    model = fl.Model(job.net, device="cpu", threads=threads)
    with job.train.run(epochs=None, workers=threads) as batches:
        for batch in batches:
            loss = model.forward(batch)["loss"]
            model.backward()
            model.update(job.optimizer)
            yield loss


def pytorch_steps(data: str, threads: int) -> Iterator[float]:
    import torch
    from torch import nn

    import flowlayers as fl

    torch.set_num_threads(threads)
    stream = fl.data.train_test(data, batch_size=BATCH, last_batch="drop")[0] | fl.parsers.Image(scale=1 / 256)
    batches = [
        (
            torch.from_numpy(batch["image"]).contiguous(memory_format=torch.channels_last),
            torch.from_numpy(batch["label"]),
        )
        for batch in (stream | fl.parsers.Label()).epoch(0)
    ]
    features = nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.Flatten()
    net = nn.Sequential(*features, nn.Linear(800, 500), nn.ReLU(inplace=True), nn.Linear(500, 10))
    net = net.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9, weight_decay=5e-4, fused=True)
    for images, labels in itertools.cycle(batches):
        loss = nn.functional.cross_entropy(net(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


CONTENDERS = {"flowlayers": flowlayers_steps, "PyTorch, channels_last": pytorch_steps}


def serve(contender: Callable[[str, int], Iterator[float]], data: str, threads: int, pipe: Connection) -> None:
    steps = contender(data, threads)
    while count := pipe.recv():
        start = time.perf_counter()
        losses = list(itertools.islice(steps, count))
        pipe.send((count * BATCH / (time.perf_counter() - start), statistics.fmean(losses)))
    steps.close()


def race(data: str, threads: int, rounds: int, steps: int) -> dict[str, list[tuple[float, float]]]:
    """(images a second, mean loss) for each round, after one that warms up."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, contender in CONTENDERS.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(contender, data, threads, theirs), daemon=True).start()
        theirs.close()
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in pipes}
    for _, (name, pipe) in itertools.product(range(rounds + 1), pipes.items()):
        pipe.send(steps)
        results[name].append(pipe.recv())
        time.sleep(0.3)  # Threads that spin after their work must be asleep before the other is timed.
    for pipe in pipes.values():
        pipe.send(0)
    for child in multiprocessing.active_children():
        child.join()
    return {name: each[1:] for name, each in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=available_cpus())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=200, help="in each round")
    options = parser.parse_args()

    from flowlayers.tools.demo import pack_sample

    with tempfile.TemporaryDirectory() as data:
        pack_sample(Path(data), overwrite=False)
        results = race(data, options.threads, options.rounds, options.steps)
    print(f"LeNet, batch {BATCH}, {options.threads} threads, {options.rounds} rounds of {options.steps} steps\n")
    print("| engine | images/s, median | range | loss in the last round |\n| --- | --- | --- | --- |")
    medians = []
    for name, each in results.items():
        rates = [rate for rate, _ in each]
        medians.append(statistics.median(rates))
        print(f"| {name} | {medians[-1]:,.0f} | {min(rates):,.0f} to {max(rates):,.0f} | {each[-1][1]:.3f} |")
    print(f"\nratio of medians: {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    main()
