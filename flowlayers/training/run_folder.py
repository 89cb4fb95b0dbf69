"""A run's folder: its lock, its metrics in metrics.jsonl and for TensorBoard, and its details in run.json."""

from __future__ import annotations

import contextlib
import fcntl
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from flowlayers.arguments import spelled
from flowlayers.errors import ModelFileError, SettingError
from flowlayers.extras import extra
from flowlayers.files import remove_partial_writes, write_bytes
from flowlayers.model.model_file import CHECKPOINTS, MODEL_FILE, checkpoints_in
from flowlayers.training.command import COMMAND_FILE

METRICS_FILE, DETAILS_FILE, REPORT_FILE = "metrics.jsonl", "run.json", "report.html"
AUDIT_FILE, AUDIT_VERSION = "audit.json", 1
_WRITTEN_WHOLE = (MODEL_FILE, DETAILS_FILE, REPORT_FILE, AUDIT_FILE, COMMAND_FILE)
TENSORBOARD = "tensorboard"
BEST = f"{CHECKPOINTS}/best.safetensors"
DETAILS_VERSION = 1

Line = dict[str, Any]
"""One line of metrics.jsonl."""

LOCK_WAIT_SECONDS = 2.0
"""How long to wait for the lock. mpiexec can return before the ranks that it has killed are gone."""


def holds_run(folder: Path) -> bool:
    """Returns whether a run has written metrics, a model or a checkpoint to `folder`."""
    metrics = folder / METRICS_FILE
    return (
        (metrics.is_file() and metrics.stat().st_size > 0)
        or (folder / MODEL_FILE).exists()
        or bool(_all_checkpoints(folder))
    )


@contextlib.contextmanager
def locked_folder(folder: Path, *, resume: bool = False, overwrite: bool = False) -> Iterator[None]:
    """Locks `folder` against other runs. The operating system releases the lock even if this process is killed."""
    if resume and overwrite:
        raise SettingError("a run can be resumed or overwritten, but not both")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise SettingError(f"{folder}: cannot hold a run: {error.strerror}") from error
    with lock:
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while not _try_lock(lock):
            if time.monotonic() > deadline:
                raise SettingError(f"{folder} is in use by another run; stop that, or choose another folder")
            time.sleep(0.05)
        if not (resume or overwrite) and holds_run(folder):
            raise SettingError(
                f"{folder} already holds a run; choose another folder, continue it with "
                f"{spelled('resume=True', '--resume')}, or replace it with {spelled('overwrite=True', '--overwrite')}"
            )
        for pattern in (METRICS_FILE, *_WRITTEN_WHOLE, f"{CHECKPOINTS}/*.safetensors"):
            remove_partial_writes(folder / pattern)
        yield


def clear(folder: Path) -> None:
    """Removes an earlier run's files, and no others."""
    for path in (*(folder / name for name in _WRITTEN_WHOLE), *_all_checkpoints(folder)):
        path.unlink(missing_ok=True)
    _clear_events(folder)


def _clear_events(folder: Path) -> None:
    for path in folder.glob(f"{TENSORBOARD}/events.out.tfevents.*"):
        path.unlink()


def write_details(folder: Path, details: Mapping[str, Any]) -> None:
    write_bytes(folder / DETAILS_FILE, json.dumps({"version": DETAILS_VERSION, **details}).encode())


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _all_checkpoints(folder: Path) -> list[Path]:
    return [*folder.glob(BEST), *checkpoints_in(folder)[::-1]]


def encode_lines(lines: Sequence[Line]) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def decode_lines(contents: bytes) -> list[Line]:
    return [json.loads(line) for line in contents.splitlines()]


def read_metrics(folder: Path) -> list[Line]:
    return decode_lines((folder / METRICS_FILE).read_bytes())


@contextlib.contextmanager
def metrics_file(folder: Path, earlier: Sequence[Line]) -> Iterator[Callable[[Line], None]]:
    """Starts metrics.jsonl with the `earlier` lines, and yields a function that appends a line."""
    write_bytes(path := folder / METRICS_FILE, encode_lines(earlier))
    with path.open("ab", buffering=0) as file:

        def add(line: Line) -> None:
            try:
                file.write(encode_lines([line]))
            except OSError as error:
                raise ModelFileError(f"{path}: cannot be written: {error.strerror}") from error

        yield add


def event_writer() -> Any:
    return extra("tensorboardX", "tensorboard", "logging for TensorBoard").SummaryWriter


@contextlib.contextmanager
def events_file(folder: Path, earlier: Sequence[Line]) -> Iterator[Callable[[Line], None]]:
    """Does what `metrics_file` does, for TensorBoard. Each value becomes the scalar `<metric>/<phase>`."""
    _clear_events(folder)
    with event_writer()(str(folder / TENSORBOARD), flush_secs=10) as writer:

        def add(line: Line) -> None:
            for key in line.keys() - {"phase", "step", "seconds"}:
                writer.add_scalar(f"{key}/{line['phase']}", line[key], line["step"])

        for line in earlier:
            add(line)
        yield add
