"""Composes a data set for each task from Fashion-MNIST, as files that a user might have.

    python bench/finetune/composed.py FASHION OUT [--tuning]

Training images are made from Fashion-MNIST's training set, and test images from its test set. With `--tuning`, both
are made from other garments of the training set, for choosing defaults on data that is never reported.
"""

import argparse
import csv
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

import flowlayers as fl

NAMES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
SIDE, TRAIN, TEST = 48, 1200, 1000
Draw = Callable[[], tuple[np.ndarray, int]]


def placed(garment: np.ndarray, size: float, angle: float, centre: np.ndarray) -> np.ndarray:
    """Returns a garment on a black square, `size` pixels wide and turned by `angle` degrees."""
    matrix = cv2.getRotationMatrix2D((13.5, 13.5), angle, size / 28)
    matrix[:, 2] += centre - 13.5
    return cv2.warpAffine(garment, matrix, (SIDE, SIDE))


def multilabel(draw: Draw, random: np.random.Generator) -> tuple[np.ndarray, list]:
    """One to four garments, each in a quarter of the image."""
    image, names = np.zeros((SIDE, SIDE), np.uint8), set()
    for quarter in random.permutation(4)[: random.integers(1, 5)]:
        garment, label = draw()
        image = np.maximum(image, placed(garment, SIDE / 2, 0, (np.array(divmod(quarter, 2)) + 0.5) * SIDE / 2))
        names.add(NAMES[label])
    return image, ["|".join(sorted(names))]


def regression(draw: Draw, random: np.random.Generator) -> tuple[np.ndarray, list]:
    """One garment, with its angle in degrees and its size in pixels."""
    angle, size = round(random.uniform(-45, 45), 2), round(random.uniform(20, 40), 2)
    return placed(draw()[0], size, angle, SIDE / 2 + random.uniform(-4, 4, 2)), [angle, size]


def segmentation(draw: Draw, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two garments that may overlap, on noise. The mask has 0 there, each garment's label + 1, and 255 on faint ink."""
    image, mask = random.integers(0, 40, (SIDE, SIDE)).astype(np.uint8), np.zeros((SIDE, SIDE), np.uint8)
    for _ in range(2):
        garment, label = draw()
        ink = placed(garment, random.uniform(22, 30), random.uniform(-10, 10), random.uniform(12, SIDE - 12, 2))
        image[ink > 20], mask[ink > 20] = ink[ink > 20], np.where(ink[ink > 20] > 40, label + 1, 255)
    return image, mask


def compose(fashion: str, out: Path, tuning: bool = False) -> dict[str, Path]:
    """Writes the sets that `out` lacks, and returns the folder of each."""
    train, test = fl.data.train_test(fashion)
    pools = {"train": (train, range(30_000)), "test": (test, range(10_000))}
    if tuning:
        pools = {"train": (train, range(30_000, 50_000)), "test": (train, range(50_000, 60_000))}
    folders = {make: out / make.__name__ for make in (multilabel, regression, segmentation)}
    for make, folder in folders.items():
        for part, count in {} if folder.exists() else {"train": TRAIN, "test": TEST}.items():
            random, (source, indices) = np.random.default_rng([count, tuning]), pools[part]

            def draw(source=source, indices=indices, random=random) -> tuple[np.ndarray, int]:
                record = source[int(random.integers(indices.start, indices.stop))]
                return record["image"].reshape(28, 28), int(record["label"])

            write_part(folder, part, [make(draw, random) for _ in range(count)])
    return {make.__name__: folder for make, folder in folders.items()}


def write_part(folder: Path, part: str, records: list[tuple]) -> None:
    """Writes `train/images` with `train/masks`, or `pictures/` with `train.csv`."""
    rows = []
    for number, (image, target) in enumerate(records):
        files = {f"pictures/{part}{number:04}.png": image}
        if isinstance(target, np.ndarray):
            files = {f"{part}/images/{number:04}.png": image, f"{part}/masks/{number:04}.png": target}
        else:
            rows.append([*files, *target])
        for name, pixels in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(folder / name), pixels)
    if rows:
        with (folder / f"{part}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["file", "labels"] if len(rows[0]) == 2 else ["file", "angle", "size"], *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fashion")
    parser.add_argument("out", type=Path)
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    print(*compose(options.fashion, options.out, options.tuning).values(), sep="\n")
