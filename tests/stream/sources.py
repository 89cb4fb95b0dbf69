"""Small sources and images for the tests of streams, data and parsers."""

import io
import struct

import numpy as np
import PIL.Image

import flowlayers as fl
from flowlayers.errors import DataError


class Numbers(fl.data.Source):
    """Record i is {"n": i}, unless it is `bad`. It notes what was read."""

    def __init__(self, count, bad=(), **settings):
        super().__init__(**settings)
        self.count, self.bad, self.reads = count, set(bad), []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(index)
        if index in self.bad:
            raise DataError("is corrupt")
        return {"n": index}


def digits(count=20, shape=(3, 8, 6), classes=4, **settings):
    images = np.random.default_rng(count).integers(0, 256, (count, *shape), np.uint8)
    return fl.data.Arrays({"image": images, "label": np.arange(count) % classes}, **settings)


def idx(values, dtype="u1"):
    array = np.asarray(values, dtype)
    return struct.pack(f">2xBB{array.ndim}I", {"u1": 8, ">i4": 12}[dtype], array.ndim, *array.shape) + array.tobytes()


def scene(height=48, width=64, seed=0):
    """A smooth RGB picture with no symmetry."""
    corners = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return PIL.Image.fromarray(corners).resize((width, height), PIL.Image.BICUBIC)


def encoded(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def photo_folder(root, count=6):
    for number in range(count):
        path = root / ("cat", "dog")[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(scene(40 + number, 56, number)))
    return root


def gather(stream, field, epoch=0, **options):
    return np.concatenate([batch[field] for batch in (stream | fl.Prefetch()).epoch(epoch, **options)])


def plain(source):
    """The records, in a form that == compares."""
    return [{k: v if isinstance(v, bytes) else np.asarray(v).tolist() for k, v in each.items()} for each in source]
