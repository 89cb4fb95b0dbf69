"""Finds the job that a name on the command line stands for."""

from __future__ import annotations

import inspect
import itertools
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.training.job import Job


def load_job(
    name: str,
    data: str | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    weights: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    log_every: int | None = None,
) -> Job:
    """The job of a Python file that defines `build(data, **settings)`, or "finetune", with the overrides given."""
    build, given = _builder(name), dict(settings or {})
    if weights is not None and "weights" in inspect.signature(build).parameters:
        given["weights"], weights = weights, None
    job = _call(name, build, data, given)
    if weights is not None:
        job = replace(job, weights=weights)
    if steps is not None:
        job = replace(job, steps=steps, epochs=None)
    if seed is not None:
        job = replace(job, seed=seed, train=job.train.reseeded(seed))
    return job if log_every is None else replace(job, log_every=log_every)


def fresh_folder(name: str) -> Path:
    """runs/<name>, or runs/<name>-2 and so on where that exists."""
    folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def _builder(name: str) -> Callable[..., Any]:
    path = Path(name)
    if name == "finetune" and not path.is_file():
        from flowlayers.tools.finetune import build

        return build
    if not path.is_file() or path.suffix != ".py":
        problem = "is not a Python file" if path.exists() else "does not exist"
        raise SettingError(f"{name} {problem}; a job is a .py file that defines build(data), or the word finetune")
    sys.path.insert(0, str(path.resolve().parent))  # As when it is run as a script, its neighbours can be imported.
    found = runpy.run_path(name, run_name=f"job_{path.stem}").get("build")
    if not callable(found):
        raise SettingError(f"{name} defines no function build(data, **settings)")
    return found


def _call(name: str, build: Callable[..., Any], data: str | None, settings: Mapping[str, Any]) -> Job:
    signature = inspect.signature(build)
    first = next(iter(signature.parameters.values()), None)
    if data is None and first and first.default is first.empty and first.kind is not first.VAR_KEYWORD:
        raise SettingError(f"{name} needs --data")
    arguments = () if data is None else (data,)
    try:
        signature.bind(*arguments, **settings)
    except TypeError as error:
        raise SettingError(f"{name}: {error}; its build takes {', '.join(signature.parameters) or 'nothing'}") from None
    job = build(*arguments, **settings)
    if not isinstance(job, Job):
        raise SettingError(f"{name}: build must return an fl.Job, but returned a {type(job).__name__}")
    return job
