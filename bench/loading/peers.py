"""The other loaders, as contenders. Each gives normalised float32 batches, resized bilinearly without antialiasing."""

import math
import random
import runpy
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import torch
from harness import HERE, WORKERS, Epoch, serve

MEAN, STD = np.float32([124, 116, 104]), np.float32([58, 57, 57])
SIZE, BATCH = 224, 32
cv2.setNumThreads(0)
torch.set_num_threads(1)


def _entries(listing: str) -> list[tuple[str, int]]:
    with open(listing, encoding="utf-8") as file:
        return [(path, int(label)) for path, label in (line.rsplit(maxsplit=1) for line in file)]


def _box(height: int, width: int) -> tuple[slice, slice]:
    for _ in range(10):
        area, aspect = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if h <= height and w <= width:
            break
    else:
        h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    top, left = random.randint(0, height - h), random.randint(0, width - w)
    return slice(top, top + h), slice(left, left + w)


def _load_photo(entry: tuple[str, int]) -> tuple[np.ndarray, int]:
    image = cv2.imdecode(np.fromfile(entry[0], np.uint8), cv2.IMREAD_COLOR_RGB)
    image = cv2.resize(image[_box(*image.shape[:2])], (SIZE, SIZE), interpolation=cv2.INTER_LINEAR)
    return cv2.flip(image, 1) if random.random() < 0.5 else image, entry[1]


def _normalise(images: np.ndarray) -> torch.Tensor:
    """A whole uint8 (N, H, W, C) batch at once, in long rows: several times faster than image by image."""
    width = images.shape[2]
    rows = torch.from_numpy(images).view(-1, width * 3).float()
    rows.sub_(torch.from_numpy(np.tile(MEAN, width))).mul_(torch.from_numpy(np.tile(1 / STD, width)))
    return rows.view(images.shape).permute(0, 3, 1, 2)


def _collate(samples: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, torch.Tensor]:
    return np.stack([image for image, _ in samples]), torch.tensor([label for _, label in samples])


class _Dataset(torch.utils.data.Dataset):
    def __init__(self, items: list[Any], load: Any) -> None:
        self.items, self.load = items, load

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.load(self.items[index])


def _data_loader(dataset: _Dataset, batch_size: int) -> Epoch:
    """Batches cross between processes as uint8, a quarter of the bytes, and are normalised on arrival."""

    def collate(samples: list[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = _collate(samples)
        return torch.from_numpy(images), labels

    settings = {"shuffle": True, "num_workers": WORKERS, "persistent_workers": True, "collate_fn": collate}
    loader = torch.utils.data.DataLoader(dataset, batch_size, **settings)
    return lambda _: (_normalise(images.numpy()).shape for images, _ in loader)


def loader_opencv(listing: str) -> Epoch:
    return _data_loader(_Dataset(_entries(listing), _load_photo), BATCH)


def loader_torchvision(listing: str) -> Epoch:
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(SIZE, antialias=False), v2.RandomHorizontalFlip()])

    def load(entry: tuple[str, int]) -> tuple[np.ndarray, int]:
        return augment(decode_image(entry[0], mode="RGB")).permute(1, 2, 0).contiguous().numpy(), entry[1]

    return _data_loader(_Dataset(_entries(listing), load), BATCH)


def spdl(listing: str) -> Epoch:
    from spdl.pipeline import PipelineBuilder

    entries = _entries(listing)

    def epoch(_: int) -> Iterator[tuple[int, ...]]:
        builder = PipelineBuilder().add_source(random.sample(entries, len(entries))).aggregate(BATCH)
        builder.pipe(lambda some: _normalise(_collate([_load_photo(each) for each in some])[0]), concurrency=WORKERS)
        pipeline = builder.add_sink(2).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from (images.shape for images in pipeline)

    return epoch


def dali(listing: str) -> Epoch:
    from nvidia.dali import fn, pipeline_def, types

    paths, labels = zip(*_entries(listing), strict=True)

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None, prefetch_queue_depth=2)
    def pipeline() -> tuple[Any, Any]:
        data, label = fn.readers.file(files=list(paths), labels=list(labels), shuffle_after_epoch=True)
        image = fn.decoders.image_random_crop(data, device="cpu", random_area=[0.08, 1.0], num_attempts=10)
        image = fn.resize(image, size=[SIZE, SIZE], interp_type=types.INTERP_LINEAR, antialias=False)
        normalise = {"mean": MEAN.tolist(), "std": STD.tolist(), "dtype": types.FLOAT, "output_layout": "CHW"}
        return fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip(), **normalise), label

    built = pipeline()
    built.build()
    return lambda _: ((BATCH, *built.run()[0].shape()[0]) for _ in range(len(paths) // BATCH))


def loader_datums(path: str) -> Epoch:
    import lmdb

    schema = runpy.run_path(str(HERE.parents[1] / "flowlayers/wire/schema.py"))
    table = [schema["Field"]("data", 4, "bytes"), schema["Field"]("label", 5, "int32")]
    datum_type = schema["build_messages"]("caffe", {"Datum": table})["Datum"]
    transaction = lmdb.open(path, readonly=True, lock=False).begin()
    padded = np.zeros((40, 40, 3), np.uint8)

    def load(key: bytes) -> tuple[np.ndarray, int]:
        datum = datum_type.FromString(transaction.get(key))
        padded[4:36, 4:36] = cv2.merge(list(np.frombuffer(datum.data, np.uint8).reshape(3, 32, 32)))
        top, left = random.randrange(9), random.randrange(9)
        image = padded[top : top + 32, left : left + 32]
        return cv2.flip(image, 1) if random.random() < 0.5 else image.copy(), datum.label

    return _data_loader(_Dataset(list(transaction.cursor().iternext(values=False)), load), 128)


if __name__ == "__main__":
    serve({each.__name__: each for each in (loader_opencv, loader_torchvision, spdl, dali, loader_datums)})
