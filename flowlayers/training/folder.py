"""A run's folder: who may use it, and where its files are."""

from __future__ import annotations

import contextlib
import fcntl
import json
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from flowlayers.errors import SettingError
from flowlayers.files import remove_partial_writes, write_bytes

METRICS_FILE, MODEL_FILE, DETAILS_FILE, REPORT_FILE = "metrics.jsonl", "model.safetensors", "run.json", "report.html"
CHECKPOINTS, TENSORBOARD = "checkpoints", "tensorboard"
BEST = f"{CHECKPOINTS}/best.safetensors"
DETAILS_VERSION = 1

DYING_SECONDS = 2.0
"""How long to wait for the lock. mpiexec can return before the ranks that it has killed are gone."""


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:08}.safetensors"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step-"))


def checkpoints_in(folder: Path) -> list[Path]:
    """The numbered ones, newest first."""
    numbered = (path for path in folder.glob(f"{CHECKPOINTS}/*") if re.fullmatch(r"step-\d+\.safetensors", path.name))
    return sorted(numbered, key=step_of, reverse=True)


def holds_run(folder: Path) -> bool:
    """A start that failed before its first line leaves none."""
    metrics = folder / METRICS_FILE
    return (metrics.is_file() and metrics.stat().st_size > 0) or (folder / MODEL_FILE).exists() or bool(_saved(folder))


@contextlib.contextmanager
def claimed(folder: Path, *, resume: bool = False, overwrite: bool = False) -> Iterator[None]:
    """Keeps other runs out of `folder`. The system lifts the lock when this process ends, however it ends."""
    if resume and overwrite:
        raise SettingError("a run can be resumed or overwritten, but not both")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise SettingError(f"{folder}: cannot hold a run: {error.strerror}") from error
    with lock:
        deadline = time.monotonic() + DYING_SECONDS
        while not _locked(lock):
            if time.monotonic() > deadline:
                raise SettingError(f"{folder} is in use by another run; stop that, or choose another folder")
            time.sleep(0.05)
        if not (resume or overwrite) and holds_run(folder):
            raise SettingError(
                f"{folder} already holds a run; choose another folder, continue it with --resume, or replace it with "
                "--overwrite"
            )
        for pattern in (METRICS_FILE, MODEL_FILE, DETAILS_FILE, f"{CHECKPOINTS}/*.safetensors"):
            remove_partial_writes(folder / pattern)
        yield


def clear(folder: Path) -> None:
    """Removes an earlier run's files, and no others."""
    for path in (*(folder / name for name in (MODEL_FILE, DETAILS_FILE, REPORT_FILE)), *_saved(folder)):
        path.unlink(missing_ok=True)
    clear_events(folder)


def clear_events(folder: Path) -> None:
    for path in folder.glob(f"{TENSORBOARD}/events.out.tfevents.*"):
        path.unlink()


def write_details(folder: Path, details: Mapping[str, Any]) -> None:
    write_bytes(folder / DETAILS_FILE, json.dumps({"version": DETAILS_VERSION, **details}).encode())


def _locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _saved(folder: Path) -> list[Path]:
    return [*folder.glob(BEST), *checkpoints_in(folder)[::-1]]
