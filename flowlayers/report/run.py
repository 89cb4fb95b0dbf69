"""Reads a run's folder for the report, whether the run has ended, was stopped, or is still going."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowlayers.errors import DataError, ModelFileError
from flowlayers.files import read_bytes
from flowlayers.layers.rbm import RBM
from flowlayers.model.loading import load
from flowlayers.model.model import Model
from flowlayers.model.model_file import MODEL_FILE, checkpoints_in, superseding_checkpoint
from flowlayers.model.net import Net
from flowlayers.net.algorithms import Algorithm, ContrastiveDivergence
from flowlayers.report.markup import NothingToShow
from flowlayers.training.run_folder import AUDIT_FILE, AUDIT_VERSION, DETAILS_FILE, DETAILS_VERSION, METRICS_FILE


@dataclass(frozen=True)
class Run:
    """A run's files. `lines` is metrics.jsonl. `details` is run.json and `audit` is audit.json, or empty if missing."""

    folder: Path
    lines: list[dict[str, Any]]
    details: dict[str, Any]
    model_file: Path | None
    model_or_reason: Model | str
    audit: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Run:
        if not (folder / METRICS_FILE).is_file():
            fault = f"holds no {METRICS_FILE}" if folder.is_dir() else "is no folder"
            raise DataError(f"{folder} {fault if folder.exists() else 'does not exist'}; give the folder of a run")
        # A live run writes its metrics before its other files. Read last, they are never behind those.
        details, checkpoints = _read_json(folder / DETAILS_FILE, DETAILS_VERSION), checkpoints_in(folder)
        path = next(iter([*folder.glob(MODEL_FILE), *checkpoints]), None)
        model_or_reason = _try_load(path) if path else "The run has saved no model and no checkpoint yet."
        lines = _read_lines(folder / METRICS_FILE)
        if path == folder / MODEL_FILE and isinstance(model_or_reason, Model):
            newer = superseding_checkpoint(folder, model_or_reason.step, lines[-1]["step"] if lines else 0)
            if newer:
                path, model_or_reason = newer, _try_load(newer)
        return cls(folder, lines, details, path, model_or_reason, _read_json(folder / AUDIT_FILE, AUDIT_VERSION))

    @property
    def model(self) -> Model:
        if isinstance(self.model_or_reason, str):
            raise NothingToShow(self.model_or_reason)
        return self.model_or_reason

    @property
    def finished(self) -> bool:
        return self.model_file == self.folder / MODEL_FILE

    def detail(self, name: str) -> Any:
        if not self.details:
            raise NothingToShow(f"The run has no {DETAILS_FILE}, which a job writes at each checkpoint and at its end.")
        return self.details[name]


def algorithm_for(net: Net) -> Algorithm:
    """Infers the training algorithm, which a model file does not record: a net that ends in an RBM needs CD."""
    return ContrastiveDivergence() if isinstance(net.nodes[-1].layer, RBM) else Algorithm()


def _try_load(path: Path) -> Model | str:
    try:
        return load(path, device="cpu", threads=1)
    except ModelFileError as error:
        return f"The model cannot be opened: {error}."


def _read_json(path: Path, version: int) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        details = dict(json.loads(read_bytes(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is damaged ({error}); the report can be written without it") from error
    if details.get("version") != version:
        raise DataError(f"{path} has version {details.get('version')}; this flowlayers reads version {version}")
    return details


def _read_lines(path: Path) -> list[dict[str, Any]]:
    """Reads metrics.jsonl. Text after the last newline is incomplete, and is ignored."""
    lines = []
    for number, text in enumerate(read_bytes(path).split(b"\n")[:-1], 1):
        try:
            line = json.loads(text)
            lines.append(line | {"phase": str(line["phase"]), "step": int(line["step"])})
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise DataError(
                f"{path}, line {number}: expected JSON with a phase and a step, not {text[:60]!r}"
            ) from error
    return lines
