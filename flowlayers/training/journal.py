"""What a run tells: lines in metrics.jsonl, and a progress bar."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from flowlayers.errors import SettingError

METRICS_FILE, MODEL_FILE = "metrics.jsonl", "model.safetensors"


class _Bar(tqdm):
    monitor_interval = 0  # Its watcher thread would outlive the run.


class Journal:
    def __init__(self, file: TextIO | None, bar: Any, quiet: bool) -> None:
        self.lines: list[dict[str, Any]] = []
        self._file, self._bar, self._quiet = file, bar, quiet
        self._start = time.perf_counter()

    def start_clock(self) -> None:
        self._start = time.perf_counter()

    def say(self, text: str) -> None:
        if not self._quiet:
            self._bar.write(text, file=sys.stderr)

    def advance(self) -> None:
        self._bar.update()

    def record(self, phase: str, step: int, metrics: Mapping[str, float], **more: float) -> None:
        line = {"phase": phase, "step": step, **metrics, **more, "seconds": round(time.perf_counter() - self._start, 4)}
        self.lines.append(line)
        if self._file:
            print(json.dumps(line), file=self._file, flush=True)
        figures = ", ".join(f"{key} {value:.4g}" for key, value in metrics.items())
        if phase == "train" and not self._bar.disable:
            self._bar.set_postfix_str(figures)
        else:
            self.say(f"step {step} {phase}: {figures}")


def check_free(folder: Path, overwrite: bool) -> None:
    metrics = folder / METRICS_FILE
    if not overwrite and ((folder / MODEL_FILE).exists() or (metrics.is_file() and metrics.stat().st_size > 0)):
        raise SettingError(f"{folder} already holds a run; choose another folder, or overwrite it with --overwrite")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / METRICS_FILE).read_text("utf-8").splitlines()]


@contextlib.contextmanager
def open_journal(folder: Path | None, steps: int, quiet: bool) -> Iterator[Journal]:
    """The bar shows on a terminal; a log file gets plain lines."""
    with contextlib.ExitStack() as stack:
        file = None
        if folder is not None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((folder / METRICS_FILE).open("w", encoding="utf-8"))
            except OSError as error:
                raise SettingError(f"{folder}: cannot hold a run: {error.strerror}") from error
        bar = stack.enter_context(_Bar(total=steps, unit="step", disable=quiet or None, dynamic_ncols=True))
        yield Journal(file, bar, quiet)
