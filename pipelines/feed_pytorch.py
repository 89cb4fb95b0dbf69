"""Feed a PyTorch training loop from a stream, without copying a batch.

    python pipelines/feed_pytorch.py PHOTOS [EPOCHS]

PHOTOS holds one folder of images for each class.
"""

import sys

import torch
from torch import nn

import flowlayers as fl

NORMALISE = {"mean": (124, 116, 104), "std": (58, 57, 57)}


def main(folder: str, epochs: int = 5) -> None:
    photos = fl.data.Folder(folder, batch_size=32, shuffle=True, max_bad_records=10)
    training, validation = photos.split(0.2, seed=0)
    augment = fl.parsers.Image(size=64, crop="random_resized", area=(0.4, 1), mirror=True, **NORMALISE)
    train = training | augment | fl.parsers.Label() | fl.Prefetch(depth=4)
    test = validation | fl.parsers.Image(size=64, resize=73, crop="center", **NORMALISE) | fl.parsers.Label()

    blocks = [(nn.Conv2d(a, b, 3, stride=2), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 16), (16, 32), (32, 64))]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(train.classes))
    # A batch is an NCHW view of channels-last memory, which is also the layout that PyTorch computes fastest in.
    net = nn.Sequential(*(layer for block in blocks for layer in block), *head).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)

    with train.run(epochs=epochs) as batches:
        for batch in batches:
            # The tensors share the batch's memory, which the stream reuses only once they are gone.
            images, labels = torch.from_numpy(batch["image"]), torch.from_numpy(batch["label"])
            loss = nn.functional.cross_entropy(net(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if batch.step == train.steps_per_epoch - 1:
                # Save batches.position with a checkpoint; run(start=position) carries on from exactly here.
                print(f"epoch {batch.epoch}: loss {loss.item():.3f}")
        print(batches.diagnosis())

    net.eval()
    right = total = 0
    with torch.no_grad():
        for batch in test.epoch(0):
            right += int((net(torch.from_numpy(batch["image"])).argmax(1).numpy() == batch["label"]).sum())
            total += len(batch.records)
    print(f"validation accuracy {right / total:.1%}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(sys.argv[1], *map(int, sys.argv[2:]))
