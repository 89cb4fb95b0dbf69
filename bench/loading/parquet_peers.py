"""Hugging Face's `datasets` as a contender, and as the writer of the Parquet files that every contender reads.

It reads its own memory-mapped Arrow copy, which is made before the timing, and fetches a whole batch in one call.
"""

import random
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import datasets
import numpy as np
import PIL.Image
from harness import Epoch, serve
from peers import BATCH, SIZE, _box, _data_loader

FILES = 4


def write(photos: str, records: str, folder: str) -> None:
    paths = sorted(path for path in Path(photos).glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))
    names = sorted({path.parent.name for path in paths})
    # A file that occurs twice in a row group would be stored once, so the repeats lie far apart.
    paths = [paths[number % len(paths)] for number in range(int(records))]
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=names)})
    shutil.rmtree(folder, ignore_errors=True)
    for part in range(FILES):
        own = paths[part * len(paths) // FILES : (part + 1) * len(paths) // FILES]
        images = [{"bytes": path.read_bytes(), "path": path.name} for path in own]
        table = datasets.Dataset.from_dict({"image": images, "label": [path.parent.name for path in own]}, features)
        # The Hub's image data sets have row groups of 100.
        table.to_parquet(f"{folder}/train-{part:05}-of-{FILES:05}.parquet", batch_size=100)


def _contender(folder: str, decode: bool, crop: Callable[[Any], np.ndarray]) -> Epoch:
    def transform(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        images = (cv2.flip(image, 1) if random.random() < 0.5 else image for image in map(crop, batch["image"]))
        return {"image": list(images), "label": batch["label"]}

    class Pairs:
        def __len__(self) -> int:
            return len(table)

        def __getitems__(self, indices: list[int]) -> list[tuple[np.ndarray, int]]:
            batch = table[indices]
            return list(zip(batch["image"], batch["label"], strict=True))

    table = datasets.Dataset.from_parquet(sorted(map(str, Path(folder).glob("*.parquet"))))
    table = table.cast_column("image", datasets.Image(decode=decode)).with_transform(transform)
    return _data_loader(Pairs(), BATCH)


def pillow(folder: str) -> Epoch:
    """`datasets` decodes, as it does by default. OpenCV still resizes, as Pillow's own resizing always antialiases."""

    def crop(image: PIL.Image.Image) -> np.ndarray:
        rows, columns = _box(image.height, image.width)
        image = image.crop((columns.start, rows.start, columns.stop, rows.stop))
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        return cv2.resize(pixels, (SIZE, SIZE), interpolation=cv2.INTER_LINEAR)

    return _contender(folder, True, crop)


def opencv(folder: str) -> Epoch:
    """`datasets` hands over the bytes, and OpenCV decodes them."""

    def crop(stored: dict[str, Any]) -> np.ndarray:
        image = cv2.imdecode(np.frombuffer(stored["bytes"], np.uint8), cv2.IMREAD_COLOR_RGB)
        return cv2.resize(image[_box(*image.shape[:2])], (SIZE, SIZE), interpolation=cv2.INTER_LINEAR)

    return _contender(folder, False, crop)


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(*sys.argv[2:])
    else:
        serve({"pillow": pillow, "opencv": opencv})
