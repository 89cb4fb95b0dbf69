"""Sums of metrics that stay on the device, with a check for a loss that is not finite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.compiler.passes import compile_graph
from flowlayers.compiler.views import View, channels_last
from flowlayers.model.runner import MOST_PLANS
from flowlayers.net.plan import Plan
from flowlayers.net.store import Store, array_input
from flowlayers.tensor.graph import Tape
from flowlayers.tensor.tensor import write_back

Clock = tuple[int, ...]


@dataclass(frozen=True)
class Fault:
    """The first pass whose loss was not finite."""

    phase: str
    clock: Clock
    batch: dict[str, np.ndarray]


class Tally:
    """Accumulates metrics on the device. Only `take` and `fault` synchronise with the host.

    The first loss that is not finite raises the store's `fault` flag. That stops all updates, and the batch is kept,
    so that the host can come later and find the model as it was.
    """

    def __init__(self, store: Store, by_count: bool) -> None:
        """Passes are weighted `by_count` of their records or labels, or else equally."""
        self._store, self._by_count = store, by_count
        self._accumulations: dict[Plan, _Accumulation] = {}
        self._sums: dict[tuple[str, ...], View] = {}
        """Kahan sums of shape (2, 2, metrics): axis 0 is value or weight, and axis 1 is sum or compensation."""

    def add(self, plan: Plan, clock: Clock) -> None:
        if plan not in self._accumulations:
            if len(self._accumulations) >= MOST_PLANS and not self._store.device.read(self._store.fault):
                self._accumulations = {}  # Each keeps its plan's memory alive.
            tables = [(table, self._sums_for(keys)) for keys, table in plan.metric_tables if table]
            self._accumulations[plan] = _Accumulation(self._store, plan, tables, self._by_count)
        self._accumulations[plan].run()
        self._accumulations[plan].clocks.append(clock)

    def fault(self) -> Fault | None:
        """Waits for the device. Finding a fault lowers the flag and empties the sums."""
        device = self._store.device
        if not device.read(self._store.fault):
            return None
        for plan, accumulation in self._accumulations.items():
            good, failed = device.read(accumulation.progress)
            if failed:
                device.write(self._store.fault, 0)
                self._accumulations, self._sums = {}, {}
                return Fault(plan.request.phase, accumulation.clocks[int(good)], plan.read(accumulation.kept))
        return None

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        totals: dict[str, Any] = {}
        for keys, view in self._sums.items():
            sums = self._store.device.read(view).astype(np.float64)
            self._store.device.write(view, 0)
            if sums.any() or any(
                accumulation.clocks and view in accumulation.sums for accumulation in self._accumulations.values()
            ):
                for key, pair in zip(keys, (sums[:, 0] - sums[:, 1]).T, strict=True):
                    totals[key] = totals.get(key, 0) + pair
        for accumulation in self._accumulations.values():
            accumulation.restart()
        return {key: float(total / weight) if weight else 0.0 for key, (total, weight) in totals.items()}

    def state(self) -> list[Any]:
        """The sums so far, exactly, for JSON."""
        return [[keys, self._store.device.read(view).tolist()] for keys, view in self._sums.items()]

    def restore(self, state: list[Any]) -> None:
        for keys, sums in state:
            self._store.device.write(self._sums_for(keys), sums)

    def _sums_for(self, keys: Sequence[str]) -> View:
        if tuple(keys) not in self._sums:
            self._sums[tuple(keys)] = self._store.device.array((2, 2, len(keys)))
        return self._sums[tuple(keys)]


class _Accumulation:
    """The program that follows each run of one plan."""

    def __init__(self, store: Store, plan: Plan, tables: Sequence[tuple[View, View]], by_count: bool) -> None:
        """`tables` pairs each of the plan's tables with its sums."""
        self._device, self.clocks, self.sums = store.device, list[Clock](), [sums for _, sums in tables]
        self.progress = store.device.array((2,))
        """The passes before any fault, and whether the fault was this plan's."""
        self.kept: dict[str, View] = {}
        """A copy of the latest batch, which stops following once the store's fault flag is up."""
        with Tape() as tape:
            for table, sums in tables:
                value, count = array_input("metrics", table).T
                weight = count if by_count else 1
                write_back(*_compensated(sums.select([0]), value * weight), *_compensated(sums.select([1]), weight))
            if (losses := plan.metric_tables[0][1]) and plan.has_loss:
                self._record_check(array_input("fault", store.fault), array_input("metrics", losses)[0, 0], plan)
        (self.run,) = compile_graph(tape.graph(), store.device).link()

    def restart(self) -> None:
        if self.clocks:
            self._device.write(self.progress, 0)
            self.clocks.clear()

    def _record_check(self, flag: Any, loss: Any, plan: Plan) -> None:
        for name, view in plan.inputs.items():
            if 0 in view.shape:
                self.kept[name] = view
                continue
            self.kept[name] = self._device.array(view.shape, order=channels_last(len(view.shape)), dtype=view.dtype)
            kept, is_frozen = array_input(f"kept {name}", self.kept[name]), np.broadcast_to(flag, view.shape) > 0
            write_back((kept, np.where(is_frozen, kept, array_input(name, view))))
        good, failed = (array_input("progress", self.progress.select([k])) for k in (0, 1))
        raised = np.where(np.isfinite(loss), flag, 1)
        write_back((good, good + 1 - raised), (failed, failed + raised - flag), (flag, raised))


def _compensated(sums: View, term: Any) -> list[tuple[Any, Any]]:
    """Kahan's summation: `sums` has a total and its compensation, so that float32 can add up a long run."""
    total, compensation = array_input("total", sums.select([0])), array_input("compensation", sums.select([1]))
    corrected = term - compensation
    return [(total, total + corrected), (compensation, ((total + corrected) - total) - corrected)]
