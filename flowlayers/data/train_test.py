"""Opens the training set and the test set in a folder."""

import glob
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flowlayers.data.detect import is_table, open_images
from flowlayers.data.idx import Idx
from flowlayers.data.image_folder import part_folders
from flowlayers.data.list_file import read_list
from flowlayers.data.lmdb import Lmdb
from flowlayers.data.names import is_hidden, is_image_name, split_parts
from flowlayers.data.relabelling import relabelled
from flowlayers.data.source import NO_LABEL, PLAIN_ORDER, Source
from flowlayers.data.storage import PathLike
from flowlayers.data.table import JSON_LINES_SUFFIXES, parquet_parts
from flowlayers.errors import DataError
from flowlayers.stream.interfaces import first_record

_PACKED = ("*ubyte", "*ubyte.gz", "*/data.mdb")
_LIST_SUFFIXES = (".txt", ".csv", ".tsv")


def train_test(folder: PathLike, **settings: Any) -> tuple[Source, Source]:
    """Returns (train, test) from a folder of the four MNIST-style IDX files, or of parts named for those splits.

    The parts may be LMDBs, folders of class folders, list files or tables; without a test part, `val` is taken. The
    test set's labels follow the training set's class names. `settings` apply to both, but the test set is read in plain
    order.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise DataError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")
    if is_packed(folder) or not (parts := image_parts(folder) or _list_parts(folder) or _table_parts(folder)):
        train, test = _open(folder, "train", "train", settings), _open(folder, "test", "test|t10k|val", settings)
        if "classes" not in settings:
            test = relabelled(test, train.classes)
    elif "train" not in parts:
        raise DataError(f"{folder} holds no train set, only {' and '.join(path.name for path in parts.values())}")
    else:
        train = open_images(parts["train"], **settings)
        settings["classes"] = train.classes
        test = open_images(held_out_part(parts, ("test", "val")), **settings)
    return train, test.with_settings(**PLAIN_ORDER)


def is_packed(folder: Path) -> bool:
    """Returns whether it holds IDX files or LMDBs."""
    return any(any(folder.glob(pattern)) for pattern in _PACKED)


def image_parts(folder: Path) -> dict[str, Path]:
    """Maps "train", "val" and "test" to their folders, list files or tables. It is empty for a folder of classes."""
    subfolders = [path.name for path in folder.glob("*") if path.is_dir() and not is_hidden(path.name)]
    parts = {part: folder / name for part, name in part_folders(folder, subfolders).items()}
    if (parts and all(map(is_labelled, parts.values()))) or (not parts and len(subfolders) > 1):
        return parts
    return _list_parts(folder) or parts or _table_parts(folder)


def _list_parts(folder: Path) -> dict[str, Path]:
    lists = (
        path.name for path in folder.glob("*") if path.suffix.lower() in _LIST_SUFFIXES and not is_hidden(path.name)
    )
    return {part: folder / name for part, name in split_parts(lists).items()}


def _table_parts(folder: Path) -> dict[str, Path]:
    """Finds parts in JSON Lines or Parquet. Hugging Face keeps its Parquet files in the subfolder `data`."""
    lines = (path.name for path in folder.glob("*") if path.suffix[1:].lower() in JSON_LINES_SUFFIXES)
    if parts := split_parts(name for name in lines if not is_hidden(name)):
        return {part: folder / name for part, name in parts.items()}
    for place in (folder, folder / "data"):
        if parts := parquet_parts([path.name for path in place.glob("*")]):
            return {part: Path(glob.escape(str(place)), name) for part, name in parts.items()}
    return {}


def held_out_part(parts: Mapping[str, Path], preferred: Sequence[str]) -> Path:
    """Returns the first `preferred` part with labels, or else the first. A competition's test set has none."""
    present = [parts[part] for part in preferred if part in parts]
    return next(filter(is_labelled, present), present[0])


def is_labelled(part: Path) -> bool:
    """Returns whether a part is a list or a table with labels, or a folder whose images lie in class folders."""
    if is_table(part):
        table = open_images(part)
        return bool((table.labels() != NO_LABEL).any()) or "label" in first_record(table)
    if part.is_file():
        return len(read_list(part, part.parent, None).labels) > 0
    entries = [path for path in part.iterdir() if not is_hidden(path.name)]
    return any(path.is_dir() for path in entries) and not any(is_image_name(path.name) for path in entries)


def _open(folder: Path, part: str, words: str, settings: dict[str, Any]) -> Source:
    named = sorted(path for path in folder.iterdir() if re.search(f"(?<![a-z])({words})", path.name, re.IGNORECASE))
    named = [path for path in named if not path.name.startswith(".")]
    images, labels = (
        [path for path in named if path.is_file() and re.search(rf"{kind}.idx\d.ubyte(\.gz)?$", path.name)]
        for kind in ("images", "labels")
    )
    databases = [path for path in named if (path / "data.mdb").exists()]
    # A file beside its own .gz is one data set, and sorts first.
    choices = {path.name.removesuffix(".gz") for path in (*images, *databases)}
    if len(choices) > 1:
        raise DataError(f"{folder} holds several {part} sets, {', '.join(sorted(choices))}; keep one there")
    if databases:
        return Lmdb(databases[0], **settings)
    if not (images and labels):
        stem = "train" if part == "train" else "t10k"
        raise DataError(
            f"{folder} holds no {part} set: expected {stem}-images-idx3-ubyte and {stem}-labels-idx1-ubyte, "
            f"gzipped or not, or an LMDB, a folder of class folders or a list file with '{part}' in its name"
        )
    return Idx(images[0], labels[0], **settings)
