"""Puts the sections of a run's report on one page."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from flowlayers.errors import SettingError
from flowlayers.files import write_bytes
from flowlayers.report.audit import duplicates, wrong_labels
from flowlayers.report.curves import curves, format_metric
from flowlayers.report.markup import Content, Markup, NothingToShow, note, tag
from flowlayers.report.net_diagram import graph
from flowlayers.report.results import confusion, kind_of_run, masks, metrics, mistakes
from flowlayers.report.run import Run
from flowlayers.report.style import STYLE
from flowlayers.report.timing import layer_times, stages
from flowlayers.report.weight_plots import filters, weights
from flowlayers.training.run_folder import REPORT_FILE

Sections = dict[str, Callable[[Run], Content]]
_RESULTS: dict[str, Sections] = {
    "classification": {"Confusion matrix": confusion},
    "multilabel": {"Classes": metrics},
    "regression": {"Errors": metrics},
    "segmentation": {"Classes": metrics, "Masks": masks},
}
_AUDIT: Sections = {"Likeliest wrong labels": wrong_labels, "Near-duplicates": duplicates}
_INSIDES: Sections = {
    "Stages": stages,
    "Time per layer": layer_times,
    "Graph": graph,
    "First-layer filters": filters,
    "Weights": weights,
}
_HEADLINES = {
    **{"accuracy": "accuracy", "macro_f1": "macro F1", "mean_average_precision": "mAP", "mae": "MAE", "r2": "R²"},
    **{"mean_iou": "mean IoU", "mean_dice": "mean Dice", "loss": "loss"},
}
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write(run: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Writes a run's folder as one HTML page that needs no network and no scripts, and returns its path.

    `output` is by default report.html in that folder. The run may be unfinished, or still going.
    """
    path = Path(run, REPORT_FILE) if output is None else Path(output)
    if path.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"{path}: the report's name must end in .html")
    found = Run.read(Path(run))
    if found.model_file and isinstance(found.model_or_reason, str):
        logging.getLogger("flowlayers").warning(found.model_or_reason)
    write_bytes(path, f"<!doctype html>\n{_page(found)}\n".encode(errors="replace"))
    return path


def _page(run: Run) -> Markup:
    name = run.folder.resolve().name
    shown = {"Curves": curves, **_RESULTS[kind_of_run(run)], "Worst mistakes": mistakes}
    shown |= (_AUDIT if run.audit else {}) | _INSIDES
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: flowlayers report"),
        tag("style", Markup(STYLE)),
    )
    header = (
        tag("h1", name),
        tag("p", _status(run), class_="note" if run.finished else "alert"),
        tag("dl", (tag("div", tag("dt", title), tag("dd", value)) for title, value in _headlines(run))),
        tag("nav", (tag("a", title, href=f"#{show.__name__}") for title, show in shown.items())),
    )
    sections = (_section(run, title, show) for title, show in shown.items())
    return tag("html", tag("head", head), tag("body", tag("header", header), tag("main", sections)), lang="en")


def _section(run: Run, title: str, show: Callable[[Run], Content]) -> Markup:
    try:
        return tag("section", tag("h2", title), show(run), id=show.__name__)
    except NothingToShow as reason:
        return tag("section", tag("h2", title), note(str(reason)), id=show.__name__, class_="omitted")


def _status(run: Run) -> str:
    place = ""
    if run.details:
        ranks = f"{run.details['ranks']} ranks, the first on " if run.details["ranks"] > 1 else ""
        place = f" on {ranks}{run.details['device']}"
    if run.finished:
        return f"A finished flowlayers run{place}."
    source = f" The net and its weights are those of {run.model_file.name}." if run.model_file else ""
    return f"An unfinished flowlayers run{place}: it is still going, or was stopped.{source}"


def _headlines(run: Run) -> Iterator[tuple[str, str]]:
    latest = {line["phase"]: line for line in run.lines}
    for phase in [phase for phase in latest if phase != "train"] or latest:
        for metric, title in _HEADLINES.items():
            # Beside a test set, the validation set has only its accuracy and its loss up here.
            if metric in latest[phase] and (phase == "test" or "test" not in latest or metric in ("accuracy", "loss")):
                yield f"{phase} {title}", format_metric(metric, latest[phase][metric])
    step, planned = max((line["step"] for line in run.lines), default=0), run.details.get("steps", 0)
    yield "steps", f"{step:,} of {planned:,}" if planned > step else f"{step:,}"
    if seconds := max((line.get("seconds", 0) for line in run.lines), default=0):
        yield "time", _duration(seconds)
    if not isinstance(run.model_or_reason, str):
        slots = (variable.slot for variable in run.model.net.variables.values())
        yield "parameters", f"{sum(math.prod(slot.shape) for slot in slots if slot.learned):,}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"
