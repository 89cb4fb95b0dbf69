"""Reading and writing a model's arrays by name."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowlayers.compiler.views import View
from flowlayers.errors import NetError
from flowlayers.model.model_file import CHECKPOINT_PREFIX
from flowlayers.net.node import LayerNode
from flowlayers.net.store import Store
from flowlayers.net.topology import Topology

_MOST_NAMED = 100

_log = logging.getLogger("flowlayers")


class NamedArrays(Mapping[str, np.ndarray]):
    """Arrays on a device, by name. Reading gives a read-only copy, so an in-place edit raises instead of being lost."""

    def __init__(self, store: Store, views: Mapping[str, View]) -> None:
        self._store, self._views = store, views

    def __getitem__(self, name: str) -> np.ndarray:
        values = self._store.read(name, self._views[name])
        values.flags.writeable = False
        return values

    def __setitem__(self, name: str, values: Any) -> None:
        view, shape = self._views[name], self._store.net.variables[name].slot.shape
        if np.shape(values) != shape:
            raise NetError(f"{name}: is {shape}, but was given {np.shape(values)}")
        with self._store.lock:
            self._store.touch()
            self._store.write(name, view, values)

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)


@dataclass
class LoadReport:
    """What `load_weights` did with each name. `skipped` gives the reason for each parameter that kept its values."""

    loaded: list[str] = field(default_factory=list)
    trimmed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    _head: LayerNode | None = field(default=None, repr=False, compare=False)
    """The net's last layer with parameters. If none of those was loaded, it is a new head."""

    def __str__(self) -> str:
        new = set(self._head.parameters.values()) if self._head else set()
        new = new if new <= self.skipped.keys() else set()
        parts = {
            "a new head": [self._head.name] if self._head and new else [],
            "loaded in part": self.trimmed,
            "not loaded": [f"{name} ({reason})" for name, reason in self.skipped.items() if name not in new],
            "not used": self.unused if len(self.unused) <= 6 else [*self.unused[:5], f"{len(self.unused) - 5} more"],
        }
        lines = [f"{title}: {', '.join(names)}" for title, names in parts.items() if names]
        return "; ".join([f"loaded {len(self.loaded)} parameters", *lines])


def load_by_name(
    parameters: NamedArrays,
    source: Mapping[str, Any],
    partial: bool = False,
    trim: bool = False,
    net: Topology | None = None,
) -> LoadReport:
    """Copies arrays from `source` to the parameters of the same name. If it raises, nothing has changed."""
    head = next((node for node in reversed(net.nodes) if node.parameters), None) if net else None
    report, staged = LoadReport(unused=[name for name in source if name not in parameters], _head=head), {}
    for name, current in parameters.items():
        given = _as_floats(name, source[name]) if name in source else None
        if given is None:
            report.skipped[name] = "missing"
        elif given.shape == current.shape:
            staged[name] = given
            report.loaded.append(name)
        elif trim and given.ndim == current.ndim and (given.ndim != 4 or given.shape[2:] == current.shape[2:]):
            shared = tuple(slice(size) for size in map(min, given.shape, current.shape))
            staged[name] = current.copy()
            staged[name][shared] = given[shared]
            report.trimmed.append(name)
        else:
            report.skipped[name] = f"the net has {current.shape}, the weights {given.shape}"
    if report.skipped and not (partial and staged):
        reasons = "; ".join(f"{name}: {reason}" for name, reason in list(report.skipped.items())[:6])
        advice = "partial loading skips these" if staged else "no parameter fits"
        raise NetError(f"the weights do not fit the net: {reasons} ({advice})")
    for name, values in staged.items():
        parameters[name] = values
    return report


def warn_of_unused(origin: object, unused: Sequence[str]) -> None:
    """Warns of unused tensors, which usually mean that the weights are those of a larger net."""
    # A checkpoint's own state and PyTorch's count of batches are not weights.
    names = [name for name in map(str, unused) if not name.startswith(CHECKPOINT_PREFIX)]
    if names := [name for name in names if not name.endswith("num_batches_tracked")]:
        rest = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        _log.warning(
            f"{origin}: these tensors are unused, as the net lacks them: {', '.join(names[:_MOST_NAMED])}{rest}"
        )


def _as_floats(name: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise NetError(f"{name}: its weights cannot be taken as float32: {error}") from error
