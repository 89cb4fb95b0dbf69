"""The report's charts: one for each metric of a run, with a line for each phase, and a regression's guesses."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from flowlayers.report.markup import Content, Markup, NothingToShow, drawing, legend_entry, note, tag
from flowlayers.report.run import Run
from flowlayers.report.style import SERIES

MOST_POINTS, _MOST_DOTS = 300, 30
_WIDTH, _HEIGHT = 400, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 380, 10, 202
_LOG_RATIO = 50
"""A loss whose greatest value is this many times its least gets a logarithmic axis."""


def curves(run: Run) -> Content:
    points: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for line in run.lines:
        for metric, value in line.items():
            if metric not in ("step", "seconds") and isinstance(value, int | float) and math.isfinite(value):
                points.setdefault(metric, {}).setdefault(line["phase"], []).append((line["step"], value))
    if not points:
        raise NothingToShow("The run has logged no metrics yet.")
    phases = dict.fromkeys(["train", *(line["phase"] for line in run.lines)])
    colors = {phase: f"series{number % len(SERIES)}" for number, phase in enumerate(phases)}
    steps = _Axis.linear(0, max(1, *(line["step"] for line in run.lines)), whole=True)
    order = sorted(points, key=lambda metric: {"loss": 0, "accuracy": 1, "rate": 3}.get(metric, 2))
    charts = [
        _chart(metric, {p: np.array(each) for p, each in points[metric].items()}, steps, colors) for metric in order
    ]
    text = "A training point is the mean over the steps since the one before it. The legends give the latest values."
    if any(len(each) > MOST_POINTS for series in points.values() for each in series.values()):
        text += " A long series is drawn as the means of short stretches, in a band from their least to their greatest."
    return note(text), tag("div", charts, class_="charts")


def format_metric(metric: str, value: float) -> str:
    return f"{value:.1%}" if _is_share(metric) else f"{value:.4g}"


def _is_share(metric: str) -> bool:
    return metric.endswith("accuracy") or metric in ("macro_f1", "mean_average_precision", "mean_iou", "mean_dice")


def scatter_plot(name: str, points: list[list[float]]) -> Markup:
    """Draws each guess against its true number. Both have one axis, so a right guess lies on the diagonal."""
    true, guesses = np.array(points).T
    axis = _Axis.linear(float(np.min(points)), float(np.max(points)))
    places = zip(axis.place(true, _LEFT, _RIGHT), axis.place(guesses, _BOTTOM, _TOP), strict=True)
    dots = tag("g", (tag("circle", cx=x, cy=y, r=2) for x, y in places), class_="series0 dots")
    diagonal = tag("line", x1=_LEFT, x2=_RIGHT, y1=_BOTTOM, y2=_TOP, class_="link")
    chart = drawing(f"guesses of {name}", _WIDTH, _HEIGHT, _grid("", axis, axis, "true value"), diagonal, dots)
    return tag("figure", tag("h3", f"{name}: the guess against the true value"), chart)


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    @classmethod
    def linear(cls, low: float, high: float, whole: bool = False) -> _Axis:
        """Returns an axis with ticks at round numbers. It ends at a tick, or with `whole` numbers at the data."""
        if high - low <= 1e-4 * abs(high):
            low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        gap = max(next(power * k for k in (1, 2, 5, 10, 20) if power * k >= (high - low) / 5.001), 1 if whole else 0)
        ticks = [k * gap for k in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
        return cls(low, high, [tick for tick in ticks if tick <= high]) if whole else cls(ticks[0], ticks[-1], ticks)

    @classmethod
    def logarithmic(cls, low: float, high: float) -> _Axis:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [10.0**power for power in powers]
        return cls(ticks[0], ticks[-1], ticks[:: math.ceil(len(ticks) / 7)], is_log=True)

    def place(self, values: np.ndarray | list[float], start: float, end: float) -> np.ndarray:
        scale = np.log if self.is_log else np.asarray
        return start + (end - start) * (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))


def _chart(metric: str, series: Mapping[str, np.ndarray], steps: _Axis, colors: Mapping[str, str]) -> Markup:
    values = np.concatenate([each[:, 1] for each in series.values()])
    low, high = float(values.min()), float(values.max())
    single_points = all(len(each) == 1 for each in series.values())
    if metric.endswith("loss") and high > _LOG_RATIO * low > 0:
        axis = _Axis.logarithmic(low, high)
    else:
        axis = _Axis.linear(min(low, 0) if metric == "rate" or single_points else low, high)
    title = "learning rate" if metric == "rate" else metric
    if axis.is_log:
        title += ", on a log scale"
    lines = (tag("g", _series(each, steps, axis), class_=colors[phase]) for phase, each in series.items())
    legend = (
        legend_entry(colors[phase], f"{phase} ", tag("b", format_metric(metric, each[-1, 1])))
        for phase, each in series.items()
    )
    chart = drawing(f"{title} by step", _WIDTH, _HEIGHT, _grid(metric, steps, axis), lines)
    return tag("figure", tag("h3", title), tag("div", legend), chart)


def _grid(metric: str, steps: _Axis, axis: _Axis, across: str = "step") -> Iterator[Markup]:
    for tick, y in zip(axis.ticks, axis.place(axis.ticks, _BOTTOM, _TOP), strict=True):
        yield tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="grid")
        label = f"{100 * tick:g}%" if _is_share(metric) else f"{tick:g}"
        yield tag("text", label, x=_LEFT - 7, y=y + 4, text_anchor="end")
    for tick, x in zip(steps.ticks, steps.place(steps.ticks, _LEFT, _RIGHT), strict=True):
        yield tag("line", x1=x, x2=x, y1=_BOTTOM, y2=_BOTTOM + 4, class_="grid")
        label = f"{tick / 1000:,g}k" if steps.high >= 10_000 and tick else f"{tick:,.0f}"
        label = label if across == "step" else f"{tick:g}"
        yield tag("text", label, x=x, y=_BOTTOM + 18, text_anchor="middle")
    yield tag("text", across, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle")


def _series(points: np.ndarray, steps: _Axis, axis: _Axis) -> Iterator[Markup]:
    stretches = np.array_split(points, min(len(points), MOST_POINTS))
    x = steps.place([each[:, 0].mean() for each in stretches], _LEFT, _RIGHT)
    least, mean, most = (
        axis.place([reduce(each[:, 1]) for each in stretches], _BOTTOM, _TOP) for reduce in (np.min, np.mean, np.max)
    )
    if len(points) > MOST_POINTS:
        yield tag("polygon", points=f"{_path(x, least)} {_path(x[::-1], most[::-1])}")
    yield tag("polyline", points=_path(x, mean))
    if len(points) <= _MOST_DOTS:
        for (step, value), across, down in zip(points, x, mean, strict=True):
            yield tag("circle", tag("title", f"step {step:,.0f}: {value:.4g}"), cx=across, cy=down, r=3)


def _path(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{across:.1f},{down:.1f}" for across, down in zip(x, y, strict=True))
