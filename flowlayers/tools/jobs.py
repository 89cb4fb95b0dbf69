"""Finds the job that a name on the command line stands for."""

from __future__ import annotations

import contextlib
import inspect
import logging
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.net.ranks import Ranks
from flowlayers.training.job import Job
from flowlayers.training.run_folder import holds_run


def load_job(
    name: str,
    data: str | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    weights: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    log_every: int | None = None,
    checkpoint_every: int | None = None,
) -> Job:
    """Loads the job called `name`, and applies the overrides.

    `name` is a Python file that defines `build(data, **settings)`, a Caffe solver, a SINGA job.conf, or "finetune".
    """
    if Path(name).is_file() and Path(name).suffix != ".py":
        from flowlayers import interop

        job = interop.load_job(name, data=data, weights=weights or (), settings=settings)
    else:
        job = _python_job(name, data, dict(settings or {}), weights)
    if steps is not None:
        job = replace(job, steps=steps, epochs=None)
    if seed is not None:
        job = replace(job, seed=seed, train=job.train.reseeded(seed))
    intervals: dict[str, Any] = {"log_every": log_every, "checkpoint_every": checkpoint_every}
    return replace(job, **{name: value for name, value in intervals.items() if value is not None})


def default_folder(name: str, resume: bool = False, overwrite: bool = False) -> Path:
    """Returns the next of runs/<name>, runs/<name>-2 and so on, or with `resume` the last that holds a run."""
    if overwrite:
        raise SettingError("--overwrite needs --out; without that, a run gets a new folder")
    folders = (path for path in Path("runs").glob("*/") if not resume or holds_run(path))
    matches = (re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", path.name) for path in folders)
    number = max((int(match[1] or 1) for match in matches if match), default=0)
    if not resume:
        number += 1
    return Path("runs", name if number <= 1 else f"{name}-{number}")


@contextlib.contextmanager
def log_on_rank_zero(ranks: Ranks) -> Iterator[None]:
    """Silences warnings on the other ranks, which read the same job and would repeat them."""
    log = logging.getLogger("flowlayers")
    level = log.level
    log.setLevel(level if ranks.leads else logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def run_file(path: Path) -> dict[str, Any]:
    """Runs a Python file and returns its globals. Like a script, it can import the files beside it."""
    sys.path.insert(0, str(path.resolve().parent))
    return runpy.run_path(str(path), run_name=f"job_{path.stem}")


def _python_job(name: str, data: str | None, settings: dict[str, Any], weights: str | None) -> Job:
    build = _find_build(name)
    if weights is None:
        return _call_build(name, build, data, settings)
    if "weights" in inspect.signature(build).parameters:
        return _call_build(name, build, data, settings | {"weights": weights})
    from flowlayers import interop

    job = _call_build(name, build, data, settings)
    return replace(job, weights=interop.read_weights(job.net, weights))


def _find_build(name: str) -> Callable[..., Any]:
    path = Path(name)
    if name == "finetune" and not path.is_file():
        from flowlayers.tools.finetune import build

        return build
    if not path.is_file():
        raise SettingError(
            f"{name} {'is not a file' if path.exists() else 'does not exist'}; a job is a .py file that defines "
            "build(data), a Caffe solver, a SINGA job.conf, the word finetune, or with --resume a run's folder"
        )
    found = run_file(path).get("build")
    if not callable(found):
        raise SettingError(f"{name} defines no function build(data, **settings)")
    return found


def _call_build(name: str, build: Callable[..., Any], data: str | None, settings: Mapping[str, Any]) -> Job:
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
