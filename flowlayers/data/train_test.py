"""A folder that holds a training set and a test set."""

import re
from pathlib import Path
from typing import Any

from flowlayers.data.files import PathLike
from flowlayers.data.idx import Idx
from flowlayers.data.lmdb import Lmdb
from flowlayers.data.source import PLAIN_ORDER, Source
from flowlayers.errors import DataError


def train_test(folder: PathLike, **settings: Any) -> tuple[Source, Source]:
    """The two sources in a folder of the four MNIST-style IDX files, or of two LMDBs named for train and test.

    `settings` apply to both, but the test set is read in plain order.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise DataError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")
    train, test = (
        _open(folder, part, words, settings) for part, words in (("train", "train"), ("test", "test|t10k|val"))
    )
    return train, test.with_settings(**PLAIN_ORDER)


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
            f"gzipped or not, or an LMDB with '{part}' in its name"
        )
    return Idx(images[0], labels[0], **settings)
