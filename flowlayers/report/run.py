"""What a run's folder holds, whether the run has ended, was cut short, or is still going."""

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
from flowlayers.net.algorithms import Algorithm, BackPropagation, ContrastiveDivergence
from flowlayers.report.markup import Omitted
from flowlayers.training.run_folder import DETAILS_FILE, DETAILS_VERSION, METRICS_FILE


@dataclass(frozen=True)
class Run:
    """`lines` is metrics.jsonl, and `facts` is run.json, or empty. `opened` is a model, or why there is none."""

    folder: Path
    lines: list[dict[str, Any]]
    facts: dict[str, Any]
    model_file: Path | None
    opened: Model | str

    @classmethod
    def read(cls, folder: Path) -> Run:
        if not (folder / METRICS_FILE).is_file():
            fault = f"holds no {METRICS_FILE}" if folder.is_dir() else "is no folder"
            raise DataError(f"{folder} {fault if folder.exists() else 'does not exist'}; give the folder of a run")
        # A run that is still going writes its metrics first, so read last they are never behind the rest.
        facts, checkpoints = _facts(folder / DETAILS_FILE), checkpoints_in(folder)
        path = next(iter([*folder.glob(MODEL_FILE), *checkpoints]), None)
        opened = _opened(path) if path else "The run has saved no model and no checkpoint yet."
        lines = _lines(folder / METRICS_FILE)
        if path == folder / MODEL_FILE and isinstance(opened, Model):
            newer = superseding_checkpoint(folder, opened.step, lines[-1]["step"] if lines else 0)
            if newer:
                path, opened = newer, _opened(newer)
        return cls(folder, lines, facts, path, opened)

    @property
    def model(self) -> Model:
        if isinstance(self.opened, str):
            raise Omitted(self.opened)
        return self.opened

    @property
    def finished(self) -> bool:
        return self.model_file == self.folder / MODEL_FILE

    def fact(self, name: str) -> Any:
        if not self.facts:
            raise Omitted(f"The run has no {DETAILS_FILE}, which a job writes at each checkpoint and at its end.")
        return self.facts[name]


def algorithm_for(net: Net) -> Algorithm:
    """A model file does not record its algorithm, but only one can train a net that ends in an RBM."""
    return ContrastiveDivergence() if isinstance(net.nodes[-1].layer, RBM) else BackPropagation()


def _opened(path: Path) -> Model | str:
    try:
        return load(path, device="cpu", threads=1)
    except ModelFileError as error:
        return f"The model cannot be opened: {error}."


def _facts(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        facts = dict(json.loads(read_bytes(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is damaged ({error}); the report can be written without it") from error
    if facts.get("version") != DETAILS_VERSION:
        raise DataError(f"{path} has version {facts.get('version')}; this flowlayers reads version {DETAILS_VERSION}")
    return facts


def _lines(path: Path) -> list[dict[str, Any]]:
    """What follows the last newline is still being written, or was cut off."""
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
