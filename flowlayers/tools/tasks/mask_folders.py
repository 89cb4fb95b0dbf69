"""Finds the folders of a segmenter's images and of their masks, and tells them from class folders."""

from __future__ import annotations

import logging
import re
from pathlib import Path

import numpy as np

from flowlayers.arguments import spelled
from flowlayers.data.image_folder import Images, holds_images
from flowlayers.data.list_columns import plain_name
from flowlayers.data.names import is_hidden, some_of, split_parts
from flowlayers.errors import DataError
from flowlayers.parsers import Image
from flowlayers.parsers.mask_labels import read_mask

Pair = tuple[Path, Path]

_IMAGES = re.compile(r"(jpeg|rgb|train(ing)?)?(image|img|photo|picture|frame|input)s?(train(ing)?)?")
_MASKS = re.compile(
    r"(train(ing)?)?(mask|seg|segmentation(class|mask|map)?|annotation|ann|label|gt|groundtruth|trimap|target)s?"
    r"(train(ing)?|path|file|png)?"
)
_FEW_VALUES = 40
_log = logging.getLogger("flowlayers")


def mask_folders(folder: Path, masks: Path | None, is_certain: bool) -> dict[str, Pair]:
    """Returns the folders of the images and the masks of each part, or of "all". It is empty if there are none.

    The parts may lie outside those folders, as in `train/images`, or inside them, as in `images/train`. Unless
    it `is_certain` that there are masks, the folders' contents must bear out their names.
    """
    if pair := (_images_for(folder, masks) or folder, masks) if masks else _pair_in(folder, is_certain):
        inner = [split_parts(_subfolders(each)) for each in pair]
        found = {
            part: (pair[0] / name, pair[1] / inner[1][part]) for part, name in inner[0].items() if part in inner[1]
        }
        if not found and masks and "train" in inner[0]:
            raise DataError(f"{pair[0]} has parts such as {inner[0]['train']!r}, but {masks} does not")
        return found or {"all": pair}
    outer = {part: _pair_in(folder / name, is_certain) for part, name in split_parts(_subfolders(folder)).items()}
    return {part: pair for part, pair in outer.items() if pair}


def _pair_in(folder: Path, is_certain: bool) -> Pair | None:
    masks = _named(folder, _MASKS)
    if masks is None or (images := _images_for(folder, masks)) is None:
        return None
    if is_certain:
        return images, masks
    others = [name for name in _subfolders(folder) if name not in (images.name, masks.name)]
    others = [name for name in others if holds_images(folder / name)]
    # A class may be named `mask` or `label` too, and that is the likelier if there are further folders of images.
    files = Images(masks)
    is_pair = _looks_like_mask(files[0]["image"]) and (not others or _is_named_after_an_image(files.key(0), images))
    if not is_pair:
        advice = spelled("task='segmentation'", "--set task=segmentation")
        _log.warning(f"{masks} does not seem to hold the masks of {images}; if it does, give {advice}")
    elif others:
        advice = spelled("task='classification'", "--set task=classification")
        _log.warning(f"{folder}: {some_of(others)} is not read; if all these folders are classes, give {advice}")
    return (images, masks) if is_pair else None


def _images_for(folder: Path, masks: Path) -> Path | None:
    """Returns the subfolder with a name such as `images`, or else the `train` that goes with `train_masks`."""
    namesake = folder / re.sub("[ _-][^ _-]*$", "", masks.name)
    is_usable = namesake.name != masks.name and namesake.is_dir() and holds_images(namesake)
    return _named(folder, _IMAGES) or (namesake if is_usable else None)


def _looks_like_mask(file: bytes) -> bool:
    """A photo has far more colours or greys than a mask, even than one with blurred edges."""
    try:
        counts = np.sort(np.unique(read_mask(file), return_counts=True)[1])
    except DataError:  # It is in colour. If it has few colours it is taken for a mask, so that the error says why.
        pixels = Image(64, color="rgb", dtype="uint8").apply(file).reshape(3, -1)
        return np.unique(pixels, axis=1).shape[1] <= pixels.shape[1] / 3
    return bool(counts[-_FEW_VALUES:].sum() >= 0.85 * counts.sum())


def _is_named_after_an_image(mask: str, images: Path) -> bool:
    """Returns whether a mask's file name contains that of any image, as `a_mask.png` does that of `a.jpg`."""
    stem, source = Path(mask).stem, Images(images)
    return any(Path(source.key(index)).stem in stem for index in range(len(source)))


def _named(folder: Path, pattern: re.Pattern[str]) -> Path | None:
    found = (folder / name for name in _subfolders(folder) if pattern.fullmatch(plain_name(name)))
    return next(filter(holds_images, found), None)


def _subfolders(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if path.is_dir() and not is_hidden(path.name))
