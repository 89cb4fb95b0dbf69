"""Checks a batch against the net, finds the plan for its shapes, and runs that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flowlayers.checks import one_of
from flowlayers.errors import DataError, NetError
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import STAGES, Plan, Request
from flowlayers.net.recording import nodes_for
from flowlayers.net.store import Store
from flowlayers.net.topology import Topology, check_names
from flowlayers.stream import Batch
from flowlayers.tensor.randomness import key_for
from flowlayers.tensor.shapes import INT, Shape

MOST_PLANS = 8
"""Only the latest few plans are kept. Those that only predict share their working memory; any other has its own."""


class Runner:
    def __init__(self, store: Store, algorithm: Algorithm, fuse: bool) -> None:
        self._store, self._algorithm, self._fuse = store, algorithm, fuse
        self._plans: dict[Request, Plan] = {}
        self._fields: dict[Request, list[str]] = {}

    def fields(self, request: Request) -> list[str]:
        """The inputs that a request needs."""
        request = replace(request, shapes=())
        if request not in self._fields:
            net = self._store.net
            wanted = request.wanted(net)
            check_names(net, wanted)
            nodes = nodes_for(net, request.phase, wanted)
            read = {*wanted, *(name for node in nodes for name in node.inputs)}
            if read.isdisjoint(net.inputs):
                raise NetError(f"none of {', '.join(wanted)} exists in the {request.phase} phase; check their phases")
            self._fields[request] = [name for name in net.inputs if name in read]
        return self._fields[request]

    def forward(self, request: Request, batch: Mapping[str, Any], clock: tuple[int, ...]) -> Plan:
        """Runs the forward part for the batch's shapes. `clock` fixes the random draws."""
        arrays = arrays_for(self._store.net, batch, self.fields(request), may_be_empty=self._store.ranks.size > 1)
        plan = self._plan(self._sized(request, {name: array.shape for name, array in arrays.items()}))
        check_labels(plan, arrays, batch)
        check_whole_numbers(plan, arrays)
        for name, array in arrays.items():
            if len(array):
                self._store.device.write(plan.inputs[name], batch[name])
        if plan.random_key:
            self._store.device.write(plan.random_key, key_for(*clock))
        plan.forward()
        return plan

    def printed(self, request: Request, batch: Mapping[str, Any], after: str) -> str:
        """The graph for the batch's shapes, as a stage of the compiler leaves it. Nothing is run."""
        one_of("after", after, STAGES)
        arrays = arrays_for(self._store.net, batch, self.fields(request))
        return self._new_plan(self._sized(request, {name: x.shape for name, x in arrays.items()})).printed(after)

    def reverse(self, plan: Plan, seeds: Mapping[str, Any]) -> None:
        for name, view in plan.seeds.items():
            if np.shape(seeds[name]) != view.shape:
                raise NetError(f"{name}: is {view.shape}, but was given a gradient of {np.shape(seeds[name])}")
            self._store.device.write(view, seeds[name])
        plan.reverse()

    def _sized(self, request: Request, shapes: dict[str, Shape]) -> Request:
        return replace(request, shapes=tuple(shapes.items()))

    def _new_plan(self, request: Request) -> Plan:
        return Plan(self._store, request, self._algorithm, self._fuse)

    def _plan(self, request: Request) -> Plan:
        plan = self._plans.pop(request, None)
        if plan is None:
            plan = self._new_plan(request)
            if request.only_predicts and plan.allocation.arena_floats > self._store.shared.floats:
                # The shared arena is about to be replaced, and these plans would keep the old one alive.
                self._plans = {key: kept for key, kept in self._plans.items() if not key.only_predicts}
            plan.link()
        self._plans[request] = plan
        if len(self._plans) > MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan


def arrays_for(
    net: Topology, batch: Mapping[str, Any], names: Sequence[str], may_be_empty: bool = False
) -> dict[str, np.ndarray]:
    if not isinstance(batch, Mapping):
        raise NetError(f"expects a batch by field, such as {{{names[0]!r}: array}}, but got a {type(batch).__name__}")
    arrays = {}
    for name in names:
        if name not in batch:
            raise NetError(f"{name}: the net needs this field, but the batch has {', '.join(batch) or 'none'}")
        array = arrays[name] = np.asarray(batch[name])
        declared = net.inputs[name].shape
        if array.dtype.kind not in "fiub":
            raise NetError(f"{name}: expects numbers, but the batch has {array.dtype}; is a parser missing?")
        if array.ndim != len(declared) + 1 or 0 in (array.shape[1:] if may_be_empty else array.shape):
            raise NetError(
                f"{name}: expects ({', '.join(['N', *map(str, declared)])}), but the batch has {array.shape}"
            )
    return arrays


def check_labels(plan: Plan, arrays: Mapping[str, np.ndarray], batch: Mapping[str, Any]) -> None:
    for layer, field, classes, ignored, are_labels, are_soft in plan.indices:
        labels = arrays[field]
        if are_soft:
            if (outside := labels[(labels < 0) | (labels > 1 + 1e-5)]).size:
                raise DataError(f"{layer}: expects soft targets from 0 to 1, but {field} has {outside[0]}")
            continue
        bad = ~((labels >= 0) & (labels < classes))
        if labels.dtype.kind == "f":
            bad |= labels != np.floor(labels)
        if bad.any() and (bad := bad & (labels != ignored)).any():
            place = tuple(np.argwhere(bad)[0])
            record = batch.describe(int(place[0])) if isinstance(batch, Batch) else f"row {place[0]} of the batch"
            kind, limit = ("labels", "the number of scores") if are_labels else ("indices", "the layer's count")
            raise DataError(
                f"{layer}: expects {kind} from 0 to {classes - 1}, but {record} has {labels[place]}; "
                f"check the {kind} and {limit}"
            )


def check_whole_numbers(plan: Plan, arrays: Mapping[str, np.ndarray]) -> None:
    """For the inputs that were declared with dtype=int."""
    for name, array in arrays.items():
        if plan.store.net.inputs[name].dtype == INT and not np.can_cast(array.dtype, INT):
            bad = ~((array >= -(2**31)) & (array < 2**31) & (array == np.floor(array)))
            if bad.any():
                raise DataError(f"{name}: expects whole numbers of 32 bits, but the batch has {array[bad][0]}")
