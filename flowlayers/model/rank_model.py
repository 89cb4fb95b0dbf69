"""One rank's part of a model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from flowlayers.compiler.differentiate import Method
from flowlayers.distributed.placement import Placement
from flowlayers.distributed.rank_plan import PartPlan
from flowlayers.errors import DataError
from flowlayers.model.model import Dump, Fields, Model
from flowlayers.model.net import Net
from flowlayers.model.runner import Runner
from flowlayers.model.training_model import TrainingModel
from flowlayers.net.plan import Plan, Request
from flowlayers.net.ranks import Ranks
from flowlayers.net.store import Store
from flowlayers.tensor.shapes import Shape


class ModelPart(TrainingModel):
    """One rank's part of a model. It supports `learn`, `update` and `evaluate`, on this rank's share of each batch.

    All ranks must make the same calls in the same order. That includes reading `parameters` and `gradients`, which
    gathers each array from all ranks.
    """

    def __init__(self, net: Net, ranks: Ranks, **settings: Any) -> None:
        self._ranks = ranks
        self._copy: TrainingModel | None = None
        super().__init__(net, **settings)

    def _open(self) -> tuple[Store, Runner]:
        placement = Placement(self.net, self._ranks.size)
        store = Store(self.net, self.device, self._ranks, placement.parameters)
        return store, _PartRunner(placement, store, **self._settings)

    def whole(self) -> Model:
        return self._gathered().whole()

    def _gathered(self) -> TrainingModel:
        """Returns a full copy on each rank. It is on the CPU if the parameters are sharded: they may not fit a GPU."""
        if self._copy is None:
            device = "cpu" if self._store.spreads and self.device.queues_work else self.device
            self._copy = TrainingModel.view(Model(self.net, device=device, seed=self.seed, **self._settings))
        self._copy.copy_from(self, self._passes)
        return self._copy

    def _inspect(self, batch: Fields, phase: str, reverse: Method | None, gradients: Fields) -> Dump:
        shares = self._ranks.gather(dict(batch))
        whole = {name: np.concatenate([share[name] for share in shares]) for name in batch}
        return self._gathered().inspect(whole, phase, reverse, gradients)


class _PartRunner(Runner):
    def __init__(self, placement: Placement, store: Store, **settings: Any) -> None:
        super().__init__(store, **settings)
        self._placement = placement

    def _sized(self, request: Request, shapes: dict[str, Shape]) -> Request:
        """Asks every rank for its share's shapes, since skipped records make the shares uneven."""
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
