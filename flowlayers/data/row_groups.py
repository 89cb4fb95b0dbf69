"""Keeps the decoded row groups of a Parquet table, since one row can be had only by decoding its whole group."""

import contextlib
import logging
import shutil
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowlayers.extras import extra
from flowlayers.files import atomic_write

MEMORY_BYTES = 2 << 30
_MOST_WASTE = 8
"""Rows decoded again for each decoded row that is used. Beyond it, groups are unpacked to the disk."""
_SPARE_DISK_BYTES = 1 << 30
_LOCKS = 64
_log = logging.getLogger("flowlayers")


@dataclass
class _Kept:
    table: Any
    size: int
    used: int = 0


class RowGroupCache:
    """Holds the latest groups of the table `name`, whose `count` groups take about `size` bytes. It is thread-safe.

    In random order, a table that does not fit would cost a whole group for each record. When that is seen to happen,
    each group is decoded once more, to an Arrow file in the cache folder, from which single rows can be mapped.
    """

    def __init__(self, name: str, count: int, size: int) -> None:
        self._name, self._count, self._size = name, count, size
        self._kept: OrderedDict[int, _Kept] = OrderedDict()
        self._seen: set[int] = set()
        """The groups that have been decoded in this pass over the table."""
        self._kept_bytes = self._used_rows = self._repeated_rows = self._repeated_bytes = 0
        self._is_thrashing = self._unpacks = False
        self._lock, self._group_locks = threading.Lock(), [threading.Lock() for _ in range(_LOCKS)]

    def get(self, group: int, rows: int, decode: Callable[[], Any], path: Callable[[], Path | None]) -> Any:
        """Returns a group as an Arrow table, of which the caller will use `rows` rows.

        `decode` reads the group, and `path` returns where it may be unpacked to, if anywhere.
        """
        with self._group_locks[group % _LOCKS]:  # Readers that want the same group decode it once.
            if (table := self._from_memory(group, rows)) is not None:
                return table
            if (unpacked := path()) and (table := _mapped(unpacked)) is not None:
                return table
            table = decode()
            if self._starts_thrashing(group, table, rows):
                self._start_unpacking(unpacked)
            if not (self._unpacks and unpacked and self._unpack(table, unpacked)):
                self._keep(group, _Kept(table, table.nbytes, rows))
            return table

    def _from_memory(self, group: int, rows: int) -> Any:
        with self._lock:
            if (kept := self._kept.get(group)) is None:
                return None
            self._used_rows += rows
            self._kept.move_to_end(group)
            kept.used += rows
            if self._is_spent(kept):
                self._kept_bytes -= self._kept.pop(group).size
            return kept.table

    def _is_spent(self, kept: _Kept) -> bool:
        """Returns whether a group has given all its rows, and would not last until the next epoch."""
        return kept.used >= len(kept.table) and self._size > MEMORY_BYTES

    def _keep(self, group: int, kept: _Kept) -> None:
        if self._is_spent(kept):
            return
        with self._lock:
            self._kept[group] = kept
            self._kept_bytes += kept.size
            while self._kept_bytes > MEMORY_BYTES and len(self._kept) > 1:
                self._kept_bytes -= self._kept.popitem(last=False)[1].size

    def _starts_thrashing(self, group: int, table: Any, rows: int) -> bool:
        """Counts a decoding, and returns True the one time that the wasted work passes its bound."""
        with self._lock:
            self._used_rows += rows
            if group in self._seen:
                self._repeated_rows += len(table)
                self._repeated_bytes += table.nbytes
            self._seen.add(group)
            if len(self._seen) == self._count:
                self._seen.clear()
            is_wasteful = self._repeated_rows > _MOST_WASTE * self._used_rows and self._repeated_bytes > MEMORY_BYTES
            if self._is_thrashing or not is_wasteful:
                return False
            self._is_thrashing = True
            return True

    def _start_unpacking(self, path: Path | None) -> None:
        if path is None:
            self._warn("the server states no version by which to recognise a copy of them")
            return
        folder = path.parent.absolute()
        free = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free
        if free < self._size + _SPARE_DISK_BYTES:
            self._warn(f"{folder} has no room for their {self._size / 1e9:.1f} GB (FLOWLAYERS_CACHE moves it)")
            return
        self._unpacks = True
        _log.warning(
            f"{self._name} does not fit in memory and is read out of order, so about {self._size / 1e9:.1f} GB of its "
            f"row groups are being unpacked to {folder}; shuffle='block' with a small block_window avoids that"
        )

    def _unpack(self, table: Any, path: Path) -> bool:
        arrow = extra("pyarrow", "parquet")
        try:
            with atomic_write(path) as partial, arrow.ipc.new_file(str(partial), table.schema) as writer:
                writer.write_table(table)
        except OSError as error:
            self._unpacks = False
            self._warn(f"they cannot be unpacked to {path.parent} ({error})")
        return self._unpacks

    def _warn(self, reason: str) -> None:
        _log.warning(
            f"{self._name} is slow to read in this order, as its row groups do not fit in memory and {reason}; "
            "give shuffle='block' with a small block_window, or convert it with `flowlayers pack`"
        )


def _mapped(path: Path) -> Any:
    """Returns the unpacked group, or None if it is missing or damaged."""
    arrow = extra("pyarrow", "parquet")
    with contextlib.suppress(OSError, arrow.ArrowException), arrow.memory_map(str(path)) as file:
        table = arrow.ipc.open_file(file).read_all()
        table.validate()
        return table
    return None
