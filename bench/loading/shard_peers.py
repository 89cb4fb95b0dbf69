"""webdataset as a contender, with the decoding and the DataLoader of the fastest PyTorch peer."""

import random

import cv2
import numpy as np
import torch
import webdataset
from harness import WORKERS, Epoch, serve
from peers import BATCH, SIZE, _box, _collate, _normalise


def _load(sample: dict[str, bytes]) -> tuple[np.ndarray, int]:
    image = cv2.imdecode(np.frombuffer(sample["jpg"], np.uint8), cv2.IMREAD_COLOR_RGB)
    image = cv2.resize(image[_box(*image.shape[:2])], (SIZE, SIZE), interpolation=cv2.INTER_LINEAR)
    return cv2.flip(image, 1) if random.random() < 0.5 else image, int(sample["cls"])


def _as_tensors(samples: list[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = _collate(samples)
    return torch.from_numpy(images), labels


def shards(urls: str, order: str) -> Epoch:
    dataset = webdataset.WebDataset(urls, shardshuffle=False if order == "sequential" else 100)
    dataset = (dataset if order == "sequential" else dataset.shuffle(1000)).map(_load)
    settings = {"num_workers": WORKERS, "persistent_workers": True, "collate_fn": _as_tensors}
    loader = torch.utils.data.DataLoader(dataset, BATCH, **settings)
    return lambda _: (_normalise(images.numpy()).shape for images, _ in loader)


if __name__ == "__main__":
    serve({"webdataset": shards})
