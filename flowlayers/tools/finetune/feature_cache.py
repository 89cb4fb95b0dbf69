"""Runs a frozen backbone on images, and keeps each image's pooled features in the cache folder for later runs."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from flowlayers.cache import cache_path
from flowlayers.model.description import describe
from flowlayers.model.model import Model
from flowlayers.net.recording import nodes_for

BATCH = 8
"""Every pass has this many images, so that an image's features do not depend on which others were missing."""
_UNSAVED = 64
"""The cache is written to whenever this many images are new."""

Place = TypeVar("Place")
Features = dict[str, np.ndarray]


def features_of(
    model: Model, names: Sequence[str], images: Iterable[tuple[Place, np.ndarray]]
) -> Iterator[tuple[Place, Features]]:
    """Yields the net's values `names` for each (C, H, W) image, with the place that came with it, in any order.

    If they are just "features", they are kept under the image's pixels. So a file that is renamed, or is in another
    fold, is found again, and one that is edited is not.
    """
    shape = model.net.shapes()[names[0]][1:]
    path = cache_path("features", _identity(model)) if list(names) == ["features"] else None
    with contextlib.closing(_Database(path)) as database:
        pending: list[tuple[Place, bytes, np.ndarray]] = []
        for place, image in images:
            key = hashlib.sha256(np.ascontiguousarray(image.transpose(1, 2, 0)).data).digest() if path else b""
            if (found := database.get(key)) and len(found) == 4 * np.prod(shape):
                yield place, {"features": np.frombuffer(found, "<f4").reshape(shape)}
                continue
            pending.append((place, key, image))
            if len(pending) == BATCH:
                yield from _computed(model, names, pending, database)
                pending = []
        yield from _computed(model, names, pending, database)


def _computed(
    model: Model, names: Sequence[str], pending: Sequence[tuple[Place, bytes, np.ndarray]], database: _Database
) -> Iterator[tuple[Place, Features]]:
    if not pending:
        return
    images = np.stack([pending[min(row, len(pending) - 1)][2].transpose(1, 2, 0) for row in range(BATCH)])
    found = model.predict({"image": images.transpose(0, 3, 1, 2)}, outputs=[name for name in names if name != "image"])
    for row, (place, key, image) in enumerate(pending):
        database.put(key, found["features"][row].astype("<f4").tobytes())
        yield place, {name: image if name == "image" else found[name][row] for name in names}


def _identity(model: Model) -> list[object]:
    """Returns all that the features depend on besides the pixels: the layers, their weights, and the device."""
    nodes, weights = nodes_for(model.net, "test", ["features"]), hashlib.sha256()
    for name in sorted({name for node in nodes for name in node.parameters.values()}):
        weights.update(model.parameters[name].tobytes())
    names = {node.name for node in nodes}
    described = [node for node in describe(model.net)["nodes"] if node["name"] in names]
    return [described, model.net.inputs["image"].shape, weights.hexdigest(), str(model.device)]


class _Database:
    """Maps bytes to bytes in an SQLite file, which several runs may share. With no file, or a bad one, it is empty."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._unsaved = path, list[tuple[bytes, bytes]]()
        self._connection: sqlite3.Connection | None = None
        if path:
            with self._dropped_on_failure():
                path.parent.mkdir(parents=True, exist_ok=True)
                self._connection = sqlite3.connect(path, timeout=60)
                self._connection.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")

    def get(self, key: bytes) -> bytes | None:
        with self._dropped_on_failure():
            if self._connection:
                return (
                    self._connection.execute("SELECT value FROM features WHERE key = ?", [key]).fetchone() or [None]
                )[0]
        return None

    def put(self, key: bytes, value: bytes) -> None:
        self._unsaved.append((key, value))
        if len(self._unsaved) == _UNSAVED:
            self._save()

    def close(self) -> None:
        self._save()
        if self._connection:
            self._connection.close()

    def _save(self) -> None:
        rows, self._unsaved = self._unsaved, []
        if self._connection and rows:
            with self._dropped_on_failure(), self._connection:
                self._connection.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)

    @contextlib.contextmanager
    def _dropped_on_failure(self) -> Iterator[None]:
        """A failure is only a warning, since it costs nothing but time."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            logging.getLogger("flowlayers").warning(
                f"cannot keep features in {self._path} ({error}); delete that file, or set FLOWLAYERS_CACHE"
            )
            if self._connection:
                self._connection.close()
            self._connection = None
