"""Sources made of other sources."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.data.pairing import paired
from flowlayers.data.source import BulkSource, Source
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.interfaces import Reader, reader_of
from flowlayers.stream.order import Groups
from flowlayers.stream.position import digest
from flowlayers.stream.read_ahead import Release
from flowlayers.stream.rows import Rows


class _Combined(BulkSource):
    def __init__(self, parts: Sequence[Source], **settings: Any) -> None:
        if not parts or not all(isinstance(part, Source) for part in parts):
            raise SettingError(f"{type(self).__name__} needs one or more sources, not {parts!r}")
        if any(isinstance(part, Mix) for part in parts):
            raise SettingError(f"a Mix inside a {type(self).__name__} would lose its weights; make the Mix outermost")
        self._parts = tuple(parts)
        self._name = f"{type(self).__name__}({', '.join(map(repr, parts))})"
        self.settings = parts[0].settings.changed(**settings)
        self.damage = tuple(message for part in parts for message in part.damage)
        self._local = all(reader_of(part).is_local for part in parts)
        self._readers = max(reader_of(part).threads for part in parts)
        self.classes = next((part.classes for part in parts if part.classes), None)
        self.color_order = next((part.color_order for part in parts if part.color_order), None)


class Mix(_Combined):
    """Draws records from `sources` at random, in the proportions of `weights`, or of their lengths.

    An epoch has as many records as all sources together, unless `epoch_size=` says otherwise. A source repeats no
    record before it has given them all. Settings that are not given are those of the first source.
    """

    def __init__(self, sources: Sequence[Source], weights: Sequence[float] | None = None, **settings: Any) -> None:
        super().__init__(sources, **settings)
        self._starts = np.cumsum([0, *map(len, sources)])
        self._weights = np.diff(self._starts) if weights is None else np.array(weights, float)
        usable = np.isfinite(self._weights).all() and (self._weights >= 0).all() and self._weights.any()
        if self._weights.shape != (len(sources),) or not usable:
            raise SettingError(f"Mix needs a weight of 0 or more for each of its {len(sources)} sources, not {weights}")
        for part in sources:
            if len(part) == 0:
                raise DataError(f"{part!r} holds no records")
            if part.classes and list(part.classes) != list(self.classes or ()):
                raise DataError(f"Mix: labels would clash, as {part!r} has classes {part.classes}, not {self.classes}")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def key(self, index: int) -> str:
        part, index = self._locate(index)
        return part.key(index)

    def describe(self, index: int) -> str:
        part, index = self._locate(index)
        return part.describe(index)

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in self._parts], (self._weights / self._weights.sum()).tolist())

    def labels(self) -> np.ndarray:
        return np.concatenate([part.labels() for part in self._parts])

    def subset(self, indices: Any, **settings: Any) -> Source:
        raise SettingError("a subset or split of a Mix would lose its weights; split each source, then mix the parts")

    def _groups(self) -> Groups:
        if self.settings.balanced:
            raise SettingError("a Mix draws by its weights, so it cannot also be balanced=True")
        return Groups(self._starts, self._weights)

    def _locate(self, index: int) -> tuple[Source, int]:
        part = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self._parts[part], index - int(self._starts[part])

    def _read(self, indices: np.ndarray) -> Rows:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        rows = Rows(len(indices))
        for owner in np.unique(owners):
            mine = np.flatnonzero(owners == owner)
            rows.put(mine.tolist(), reader_of(self._parts[owner]).read(indices[mine] - self._starts[owner]))
        return rows


class Zip(_Combined):
    """Joins the records of sources of equal length: the files of two folders by name, and any others by position.

    `source` gives all its fields. Each entry of `fields` adds one more, from another source's "image" field, or from
    the field that a (source, field) pair names: `Zip(images, {"mask": masks, "weight": (table, "w")})`. Settings that
    are not given are those of `source`.
    """

    def __init__(self, source: Source, fields: Mapping[str, Source | tuple[Source, str]], **settings: Any) -> None:
        if not isinstance(fields, Mapping):
            raise SettingError("Zip needs a name for each further source, as in Zip(images, {'target': targets})")
        added = {name: each if isinstance(each, tuple) else (each, "image") for name, each in fields.items()}
        super().__init__([source, *(part for part, _ in added.values())], **settings)
        self._added = {name: (paired(source, part), field) for name, (part, field) in added.items()}
        self._parts = (source, *(part for part, _ in self._added.values()))
        self.color_order = source.color_order
        if "label" in self._added:
            self.classes = self._added["label"][0].classes

    def __len__(self) -> int:
        return len(self._parts[0])

    def __reader__(self) -> Reader:
        preloads = [preload for part in self._parts if (preload := reader_of(part).preload)]

        def preload_all(indices: np.ndarray) -> Release:
            releases = contextlib.ExitStack()
            for preload in preloads:
                releases.callback(preload(indices))
            return releases.close

        return dataclasses.replace(super().__reader__(), preload=preload_all if preloads else None)

    def key(self, index: int) -> str:
        return self._parts[0].key(index)

    def describe(self, index: int) -> str:
        return " with ".join(part.describe(index) for part in self._parts)

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in self._parts], [(n, f) for n, (_, f) in self._added.items()])

    def labels(self) -> np.ndarray:
        part, field = self._added.get("label", (self._parts[0], "label"))
        return part.labels() if field == "label" else super().labels()

    def _color_order_of(self, field: str) -> str | None:
        part, own = self._added.get(field, (self._parts[0], field))
        return reader_of(part).color_order(own)

    def _read(self, indices: np.ndarray) -> Rows:
        rows = reader_of(self._parts[0]).read(indices)
        for name, (part, field) in self._added.items():
            other = reader_of(part).read(indices)
            rows.fields[name] = other.column(field)
            for row, reason in other.bad.items():
                rows.bad.setdefault(row, f"its {name!r} {reason}")
        return rows


class SideBySide(_Combined):
    """Reads sources in parallel, each repeating at its own length. Source k gives "k.image" and "k.label"."""

    def __len__(self) -> int:
        return math.lcm(*map(len, self._parts))

    def describe(self, index: int) -> str:
        return " with ".join(part.describe(index % len(part)) for part in self._parts)

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in self._parts])

    def _color_order_of(self, field: str) -> str | None:
        return {f"{number}.image": part.color_order for number, part in enumerate(self._parts)}.get(field)

    def _read(self, indices: np.ndarray) -> Rows:
        rows = Rows(len(indices))
        for number, part in enumerate(self._parts):
            own = reader_of(part).read(indices % len(part))
            rows.fields |= {f"{number}.{field}": column for field, column in own.fields.items()}
            rows.bad |= own.bad
        return rows
