"""Small data sets for each task, in which a colour says all, and the means to run the commands on them."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
from click.testing import CliRunner
from safetensors.numpy import load_file

from flowlayers.cli import main
from tests.backbones.inputs import RECORDED
from tests.backbones.tiny import edited

NAMES = ["blue", "green", "red"]
PARTS = {"train": 48, "test": 16}
PALETTE = [0, 0, 0, 10, 20, 30, 0, 200, 0, 200, 0, 0] + [7] * 756


def _lively(folder):
    """The recorded ResNet is mostly dead. With 16 channels and these weights, its features show an image's colours."""
    random, tensors = np.random.default_rng(0), {}
    for name, values in sorted(load_file(RECORDED / "resnet18/model.safetensors").items()):
        values = np.zeros([16 if size in (4, 8) else size for size in values.shape], np.float32)
        if values.ndim > 1:
            tensors[name] = random.normal(0, values[0].size ** -0.5, values.shape).astype(np.float32)
        elif values.ndim == 1:
            tensors[name] = np.full_like(
                values, {"weight": 1, "bias": 0.3, "running_var": 1}.get(name.rpartition(".")[2], 0)
            )
    return edited("resnet18", folder, tensors=tensors)


_SCRATCH = tempfile.TemporaryDirectory()
TINY = _lively(Path(_SCRATCH.name))


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def picture(seed, color=(0, 0, 0), size=(36, 40)):
    """Noise on a colour, which is given as its shares of blue, green and red."""
    return (np.random.default_rng(seed).integers(50, size=(*size, 3)) + 200 * np.array(color[::-1])).astype(np.uint8)


def save(path, pixels, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = PIL.Image.fromarray(pixels)
    if palette:
        image.putpalette(palette)
    image.save(path, **options)
    return path


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def listed(folder, header, labels):
    """Writes a picture for each row of labels, and a CSV of them."""
    rows = [[save(folder / f"{k}.png", picture(k)).name, *row] for k, row in enumerate(labels)]
    return write_rows(folder / "labels.csv", [["file", *header], *rows])


def class_folders(folder, count=12, seed=0):
    for number in range(count):
        save(folder / NAMES[number % 3] / f"{number}.png", picture(seed + number, np.eye(3)[number % 3]))
    return folder


def classification(folder):
    for part, count in PARTS.items():
        class_folders(folder / part, count, 100 * count)
    return folder


def _tables(folder, header, draw):
    for part, count in PARTS.items():
        random, rows = np.random.default_rng(count), []
        for number in range(count):
            color, cells = draw(random)
            rows.append([f"images/{part}{number}.png", *cells])
            save(folder / rows[-1][0], picture(100 * count + number, color))
        write_rows(folder / f"{part}.csv", [["file", *header], *rows])
    return folder


def multilabel(folder):
    def draw(random):
        color = random.integers(2, size=3)
        return color, ["|".join(np.compress(color, NAMES))]

    return _tables(folder, ["labels"], draw)


def regression(folder):
    def draw(random):
        blue, red = random.random(2)
        return (blue, 0, red), [round(1000 + 50 * blue, 2), round(-red, 3)]

    return _tables(folder, ["=price", "depth"], draw)


def scene(seed, size=(36, 40)):
    """A green and a red box on black. The mask has 0, 2 and 3, and 255 in its top row."""
    random, mask = np.random.default_rng(seed), np.zeros(size, np.uint8)
    for value in (2, 3):
        top, left = random.integers(20, size=2)
        mask[top : top + 16, left : left + 18] = value
    image = picture(seed, size=size) + 200 * np.stack([mask == 3, mask == 2, mask == 9], 2).astype(np.uint8)
    mask[0] = 255
    return image, mask


def mask_pairs(images, masks, count, seed=0, change=lambda mask: mask, suffix="png", **options):
    for number in range(count):
        image, mask = scene(seed + number, (36, 40 + 4 * (number % 2)))
        save(images / f"{number}.png", image)
        save(masks / f"{number}.{suffix}", change(mask), **options)


def segmentation(folder):
    for part, count in PARTS.items():
        mask_pairs(folder / part / "images", folder / part / "masks", count, 100 * count, palette=PALETTE)
    return folder


WRITERS = {write.__name__: write for write in (classification, multilabel, regression, segmentation)}
