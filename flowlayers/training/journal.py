"""A run's lines of metrics, in metrics.jsonl and for TensorBoard."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from flowlayers.errors import ModelFileError
from flowlayers.extras import extra
from flowlayers.files import write_bytes
from flowlayers.training.folder import METRICS_FILE, TENSORBOARD, clear_events

Line = dict[str, Any]


def as_bytes(lines: Sequence[Line]) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def from_bytes(contents: bytes) -> list[Line]:
    return [json.loads(line) for line in contents.splitlines()]


def read_metrics(folder: Path) -> list[Line]:
    return from_bytes((folder / METRICS_FILE).read_bytes())


@contextlib.contextmanager
def metrics_file(folder: Path, earlier: Sequence[Line]) -> Iterator[Callable[[Line], None]]:
    """Starts the file with the `earlier` lines, and gives a function that adds one."""
    write_bytes(path := folder / METRICS_FILE, as_bytes(earlier))
    with path.open("ab", buffering=0) as file:

        def add(line: Line) -> None:
            try:
                file.write(as_bytes([line]))
            except OSError as error:
                raise ModelFileError(f"{path}: cannot be written: {error.strerror}") from error

        yield add


def event_writer() -> Any:
    return extra("tensorboardX", "tensorboard", "logging for TensorBoard").SummaryWriter


@contextlib.contextmanager
def events_file(folder: Path, earlier: Sequence[Line]) -> Iterator[Callable[[Line], None]]:
    """As `metrics_file`, with a scalar `<metric>/<phase>` for each figure."""
    clear_events(folder)
    with event_writer()(str(folder / TENSORBOARD), flush_secs=10) as writer:

        def add(line: Line) -> None:
            for key in line.keys() - {"phase", "step", "seconds"}:
                writer.add_scalar(f"{key}/{line['phase']}", line[key], line["step"])

        for line in earlier:
            add(line)
        yield add
