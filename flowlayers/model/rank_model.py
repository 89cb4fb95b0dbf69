"""One rank's part of a model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from flowlayers.distributed.placement import Placement
from flowlayers.distributed.rank_plan import PartPlan
from flowlayers.errors import DataError
from flowlayers.model.dump import Dump
from flowlayers.model.model import Fields, Model
from flowlayers.model.net import Net
from flowlayers.model.runner import Runner
from flowlayers.model.weights import NamedArrays
from flowlayers.net.plan import Plan, Request
from flowlayers.net.ranks import Ranks
from flowlayers.net.store import Store
from flowlayers.tensor.shapes import Shape


class ModelPart(Model):
    """Serves `learn`, `update` and `evaluate`, each rank passing its own share of the batch.

    All ranks make the same calls in the same order, also to read `parameters` and `gradients`, which come whole.
    """

    def __init__(self, net: Net, ranks: Ranks, **settings: Any) -> None:
        self._ranks = ranks
        self._copy: Model | None = None
        super().__init__(net, **settings)

    def _open(self) -> tuple[Store, Runner]:
        placement = Placement(self.net, self._ranks.size)
        store = Store(self.net, self.device, self._ranks, placement.parameters)
        return store, _PartRunner(placement, store, **self._settings)

    def _whole(self) -> Model:
        """A copy on each rank. It is on the CPU if ranks divide the parameters, as these may not fit one GPU."""
        if self._copy is None:
            device = "cpu" if self._store.spreads and self.device.queues_work else self.device
            self._copy = Model(self.net, device=device, seed=self.seed, **self._settings)
        copy = self._copy
        copy.load_weights(dict(self.parameters))
        copy.step, copy._passes, copy.preprocessing, copy.classes = *self._clock[1:], self.preprocessing, self.classes
        copy._measured, copy._copied_metrics = None, self.metrics
        copy.gradients = NamedArrays(
            copy._store, {name: copy._store.buffer_for("backward", name) for name in self.gradients}
        )
        for name, gradient in self.gradients.items():
            copy.gradients[name] = gradient
        return copy

    def _inspect(self, batch: Fields, phase: str, reverse: str | None, gradients: Fields) -> Dump:
        shares = self._ranks.gather(dict(batch))
        whole = {name: np.concatenate([share[name] for share in shares]) for name in batch}
        return self._whole()._inspect(whole, phase, reverse, gradients)


class _PartRunner(Runner):
    def __init__(self, placement: Placement, store: Store, **settings: Any) -> None:
        super().__init__(store, **settings)
        self._placement = placement

    def _sized(self, request: Request, shapes: dict[str, Shape]) -> Request:
        """Skipped records make shares uneven in ways that only their own ranks know."""
        everyone = self._store.ranks.gather(shapes)
        wholes, shares = [], []
        for name in shapes:
            sizes = tuple(each[name][0] for each in everyone)
            records = sorted({each[name][1:] for each in everyone if each[name][0]})
            if len(records) != 1:
                found = " and ".join(map(str, records)) or "no record"
                raise DataError(f"{name}: a batch needs records of one shape on all ranks, but has {found}")
            wholes.append((name, (sum(sizes), *records[0])))
            shares.append(sizes)
        return replace(request, shapes=tuple(wholes), shares=tuple(shares))

    def _new_plan(self, request: Request) -> Plan:
        return PartPlan(self._placement, self._store, request, self._algorithm, self._fuse)
