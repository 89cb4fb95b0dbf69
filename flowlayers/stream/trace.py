"""A timeline of a run, in the Chrome trace format that Perfetto reads."""

import json
import os
import threading
from typing import Any

from flowlayers.errors import SettingError


class Trace:
    """Writes each span as it ends, so that a long run holds none in memory. Any thread may add one."""

    def __init__(self, path: str | os.PathLike[str], start: float) -> None:
        try:
            # Buffered text would be written a second time by a forked child.
            self._file = open(path, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
        except OSError as error:
            raise SettingError(f"cannot write the trace {path}: {error.strerror}") from error
        self._start = start
        self._lanes: dict[str, int] = {}
        self._lock = threading.Lock()
        first = {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "flowlayers"}}
        self._file.write('{"traceEvents": [\n' + json.dumps(first))

    def add(self, stage: str, worker: int, start: float, end: float, **details: Any) -> None:
        """Records that a worker of `stage` was busy from `start` to `end`."""
        lane = f"{stage} {worker}"
        with self._lock:
            if lane not in self._lanes:
                self._lanes[lane] = len(self._lanes) + 1
                self._write(ph="M", tid=self._lanes[lane], name="thread_name", args={"name": lane})
            at, length = (start - self._start) * 1e6, (end - start) * 1e6
            self._write(ph="X", tid=self._lanes[lane], name=stage, ts=at, dur=length, args=details)

    def close(self) -> None:
        """Completes the file. Later spans are dropped."""
        with self._lock:
            if not self._file.closed:
                self._file.write("\n]}\n")
                self._file.close()

    def _write(self, **event: Any) -> None:
        if not self._file.closed:
            self._file.write(",\n" + json.dumps({"pid": 0, **event}))
