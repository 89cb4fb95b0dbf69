"""The spread of each parameter's values."""

from __future__ import annotations

import numpy as np

from flowlayers.net.node import Variable
from flowlayers.report.markup import Content, Markup, Omitted, drawing, note, sides_of, table, tag
from flowlayers.report.run import Run

_BINS, _BIN_WIDTH, _HEIGHT = 40, 4, 22


def weights(run: Run) -> Content:
    model = run.model
    if not model.net.variables:
        raise Omitted("The net has no parameters.")
    rows = [_row(name, variable, model.parameters[name]) for name, variable in model.net.variables.items()]
    head = ("parameter", "shape", "mean", "std", "zeros", "least", "histogram", "greatest")
    return note(f"At step {model.step:,}, in the order of the net."), table(head, "<<>>>>>>", rows)


def _row(name: str, variable: Variable, values: np.ndarray) -> tuple[Content, ...]:
    finite = values[np.isfinite(values)].astype(np.float64)
    title: list[Content] = [name]
    if not variable.trainable:
        title.append(tag("small", " frozen" if variable.slot.learned else " not learned"))
    if finite.size < values.size:
        title.append(tag("b", f" {values.size - finite.size:,} not finite", class_="wrong"))
    if not finite.size:
        return (title, sides_of(values.shape), *"------")
    mean, std, least, most = (f"{figure(finite):.3g}" for figure in (np.mean, np.std, np.min, np.max))
    return title, sides_of(values.shape), mean, std, f"{np.mean(finite == 0):.0%}", least, _histogram(finite), most


def _histogram(values: np.ndarray) -> Markup:
    low, high = values.min(), values.max()
    places = (values - low) / (high - low) if high > low else np.full(1, 0.5)
    counts = np.histogram(places, _BINS, (0, 1))[0]
    outline = "".join(f"V{_HEIGHT - height:.0f}h{_BIN_WIDTH}" for height in np.ceil(_HEIGHT * counts / counts.max()))
    path = tag("path", d=f"M0,{_HEIGHT}{outline}V{_HEIGHT}z", class_="histogram")
    return drawing("histogram", _BINS * _BIN_WIDTH, _HEIGHT, path)
