"""Sums of metrics that stay on the device, with a watch for a loss that is not finite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.compiler.allocate import Layout
from flowlayers.compiler.program import Program
from flowlayers.compiler.views import View, channels_last
from flowlayers.model.runner import MOST_PLANS
from flowlayers.net.plan import Plan
from flowlayers.net.store import Store

Clock = tuple[int, ...]


@dataclass(frozen=True)
class Fault:
    """The first pass whose loss was not finite."""

    phase: str
    clock: Clock
    batch: dict[str, np.ndarray]


class Tally:
    """Adds up the metrics of passes with no word from the device, until `take`.

    The first loss that is not finite raises the store's `fault` flag. That stops all updates, and the batch is kept,
    so that the host can come later and find the model as it was.
    """

    def __init__(self, store: Store, by_count: bool) -> None:
        """Passes are weighted `by_count` of their records or labels, or else equally."""
        self._store, self._by_count = store, by_count
        self._watches: dict[Plan, _Watch] = {}
        self._sums: dict[tuple[str, ...], View] = {}
        """For each table of metrics: (weighted value, weight) by (sum, its excess) by metric."""

    def add(self, plan: Plan, clock: Clock) -> None:
        if plan not in self._watches:
            if len(self._watches) >= MOST_PLANS and not self._store.device.read(self._store.fault):
                self._watches = {}  # Each keeps its plan's memory alive.
            tables = [(table, self._sums_for(keys)) for keys, table in plan.metric_tables if table]
            self._watches[plan] = _Watch(self._store, plan, tables, self._by_count)
        self._watches[plan].run()
        self._watches[plan].clocks.append(clock)

    def fault(self) -> Fault | None:
        """Waits for the device. Finding a fault lowers the flag and empties the sums."""
        device = self._store.device
        if not device.read(self._store.fault):
            return None
        for plan, watch in self._watches.items():
            good, failed = device.read(watch.progress)
            if failed:
                device.write(self._store.fault, 0)
                self._watches, self._sums = {}, {}
                return Fault(plan.request.phase, watch.clocks[int(good)], plan.read(watch.kept))
        return None

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        totals: dict[str, Any] = {}
        for keys, view in self._sums.items():
            sums = self._store.device.read(view).astype(np.float64)
            self._store.device.write(view, 0)
            if sums.any() or any(watch.clocks and view in watch.sums for watch in self._watches.values()):
                for key, pair in zip(keys, (sums[:, 0] - sums[:, 1]).T, strict=True):
                    totals[key] = totals.get(key, 0) + pair
        for watch in self._watches.values():
            watch.restart()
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


class _Watch:
    """The program that follows each run of one plan."""

    def __init__(self, store: Store, plan: Plan, tables: Sequence[tuple[View, View]], by_count: bool) -> None:
        """`tables` pairs each of the plan's tables with its sums."""
        self._device, self.clocks, self.sums = store.device, list[Clock](), [sums for _, sums in tables]
        program = Program(store.device)
        for table, view in tables:
            value, count, sums = program.tensor(table).T[0], program.tensor(table).T[1], program.tensor(view)
            weight = count if by_count else 1
            program.assign(*_compensated(sums[0], value * weight), *_compensated(sums[1], weight))
        self.progress = store.device.array((2,))
        """The passes before any fault, and whether the fault was this plan's."""
        self.kept = {}
        if (losses := plan.metric_tables[0][1]) and plan.has_loss:
            flag: Any = program.tensor(store.fault)
            for name, view in plan.inputs.items():
                if 0 in view.shape:
                    self.kept[name] = view
                    continue
                self.kept[name] = store.device.array(view.shape, order=channels_last(len(view.shape)))
                kept: Any = program.tensor(self.kept[name])
                program.assign((kept, np.where(flag > 0, kept, program.tensor(view))))  # type: ignore[call-overload]
            good, failed = program.tensor(self.progress)[0], program.tensor(self.progress)[1]
            raised = np.where(abs(program.tensor(losses)[0, 0]) < np.inf, flag, 1)
            program.assign((good, good + 1 - raised), (failed, failed + raised - flag), (flag, raised))
        (self.run,) = Layout(program).link()

    def restart(self) -> None:
        if self.clocks:
            self._device.write(self.progress, 0)
            self.clocks.clear()


def _compensated(sums: Any, term: Any) -> list[tuple[Any, Any]]:
    """Kahan's summation: `sums` is the total and its excess, so that float32 can add up a long run."""
    total, excess = sums[0], sums[1]
    corrected = term - excess
    return [(total, total + corrected), (excess, ((total + corrected) - total) - corrected)]
