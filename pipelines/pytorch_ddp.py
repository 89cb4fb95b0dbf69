"""Train with PyTorch's DistributedDataParallel from a stream, and resume after a crash on any number of processes.

    torchrun --nproc-per-node 2 pipelines/pytorch_ddp.py PHOTOS CHECKPOINT [EPOCHS]

PHOTOS holds one folder of images for each class. If the file CHECKPOINT exists, training goes on from it.
"""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import flowlayers as fl

BATCH_SIZE = 32  # over all processes, so that their number changes no update
CHECKPOINT_EVERY = 5
NORMALISE = {"mean": (124, 116, 104), "std": (58, 57, 57)}


def photos(folder: str) -> fl.Stream:
    source = fl.data.Folder(folder, batch_size=BATCH_SIZE, shuffle=True)
    augment = fl.parsers.Image(size=64, crop="random_resized", area=(0.4, 1), mirror=True, **NORMALISE)
    return source | augment | fl.parsers.Label() | fl.Prefetch(depth=4)


def small_net(classes: int) -> nn.Module:
    torch.manual_seed(0)
    widths = (3, 16), (16, 32), (32, 64)
    # Unlike BatchNorm, GroupNorm does not depend on which records share a process.
    blocks = [nn.Sequential(nn.Conv2d(a, b, 3, stride=2), nn.GroupNorm(4, b), nn.ReLU()) for a, b in widths]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def save(parts: dict, path: Path) -> None:
    """Replaces the checkpoint in one step, so that a process that is killed leaves the last one whole."""
    partial = path.with_name(f"{path.name}.partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(path)


def train(folder: str, checkpoint: Path, epochs: int, device: torch.device) -> None:
    stream = photos(folder)
    dataset = stream.torch()  # Each process reads only its own slice of every batch.
    net = small_net(len(stream.classes)).to(device)
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
    parts = {"net": net, "optimizer": optimizer, "data": dataset}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(net)
    is_first, ranks = distributed.get_rank() == 0, distributed.get_world_size()

    for epoch in range(dataset.state_dict()["epoch"], epochs):
        dataset.set_epoch(epoch)
        for step, batch in enumerate(dataset, dataset.state_dict()["step"] + 1):
            scores = parallel(batch["image"].to(device))
            # Slices may differ in length, or be empty, and DDP averages over processes. This weighs records equally.
            loss = nn.functional.cross_entropy(scores, batch["label"].to(device), reduction="sum") * ranks / BATCH_SIZE
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if is_first and (step % CHECKPOINT_EVERY == 0 or step == len(dataset)):
                save(parts, checkpoint)  # The dataset's state is the same in every process.
                print(f"epoch {epoch}, step {step} of {len(dataset)}: loss {loss.item():.3f}", flush=True)


def main(folder: str, checkpoint: str, epochs: int = 5) -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(folder, Path(checkpoint), epochs, device)
    distributed.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4) or "LOCAL_RANK" not in os.environ:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
