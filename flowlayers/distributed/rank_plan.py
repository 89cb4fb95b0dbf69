"""One rank's plan of a partitioned net, and what crosses between the ranks as it runs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowlayers.compiler.device import MetaDevice
from flowlayers.distributed.placement import Placement
from flowlayers.distributed.rank_recording import Buckets, RankRecording, fill_buckets
from flowlayers.distributed.rewiring import BridgeSrc, Rewiring, piece_name
from flowlayers.layers.loss import Loss
from flowlayers.net.algorithms import Algorithm, ForwardPass
from flowlayers.net.messages import Messages
from flowlayers.net.plan import Metrics, Plan, Request, metric_sources
from flowlayers.net.store import Store
from flowlayers.net.topology import Topology, check_names
from flowlayers.stream.order import share_of
from flowlayers.tensor.tensor import Tensor, as_tensor, full, output


def uncut_and_rewired(placement: Placement, request: Request, algorithm: Algorithm) -> tuple[Plan, Rewiring]:
    """The plan of the uncut net, which takes no memory and cannot run, and the net as it is rewired."""
    whole = Plan(Store(placement.net, MetaDevice()), replace(request, shares=()), algorithm, fuse=True)
    shares = {name: sizes for (name, _), sizes in zip(request.shapes, request.shares, strict=True)}
    return whole, Rewiring(placement, whole.nodes, whole.recording.values, shares, request.outputs)


class PartPlan(Plan):
    """`inputs` and `outputs` hold this rank's records. The metrics are those of the whole batch on every rank.

    In training they are ready only after `reverse`, so that the ranks need not wait for each other in between.
    """

    recording: RankRecording

    def __init__(self, placement: Placement, store: Store, request: Request, algorithm: Algorithm, fuse: bool) -> None:
        self._whole, self._rewiring = uncut_and_rewired(placement, request, algorithm)
        self._messages = Messages(store.ranks)
        self._replicated = [name for name in self._whole.gradient_names if name not in store.spreads]
        self.has_loss, self.indices = self._whole.has_loss, self._whole.indices
        super().__init__(store, request, algorithm, fuse)

    def _record(self) -> None:
        self._record_forward_pass()
        loss = self._loss()
        if not self.request.reverse:
            self._record_metrics(self._total_metrics(loss))
        self._end_forward_pass()
        if self.request.reverse:
            gradients = dict(self._gradients())
            if not self._has_backpropagated:
                buckets = Buckets(self.store.net, self._whole.nodes, self._replicated, self._messages)
                gradients |= buckets.totals(gradients)
            self._record_metrics(self._total_metrics(loss))
            zeros = {name: full(self.store.parameters[name].shape, 0) for name in self._whole.gradient_names}
            self._record_gradients({name: gradients.get(name, zero) for name, zero in zeros.items()})
            self._state.write_back(self.recording.values)
        del self._forward_pass

    def _record_forward_pass(self) -> None:
        request, rewiring, rank, whole = self.request, self._rewiring, self.store.ranks.rank, self._whole.recording
        shares = zip(request.shapes, request.shares, strict=True)
        inputs = self._new_inputs({name: (sizes[rank], *shape[1:]) for (name, shape), sizes in shares})
        self.recording = recording = RankRecording(
            whole,
            [part for part in rewiring.parts if part.rank == rank],
            rewiring.shapes,
            self._messages,
            self._replicated,
            sources={piece_name(name, rank): x for name, x in inputs.items()} | self._state.parameters,
            state=self._state,
            training=request.phase == "train",
            fuse=self._fuse,
        )
        for name, pieces in rewiring.shown.items():
            none = full((0, *whole.shapes[name][1:]), 0, whole.values[name].dtype)
            output(name, recording.values[pieces[rank]] if rank in pieces else none)
        self._pieces = {
            name: piece
            for part in recording.working.values()
            for name, piece in zip(part.origin.outputs, part.outputs, strict=True)
        }
        values = inputs | self._state.parameters | {name: recording.values[x] for name, x in self._pieces.items()}
        calls = {name: recording.calls[part] for name, part in recording.working.items()}
        self._forward_pass = ForwardPass(self.nodes, calls, values, self._backpropagate)

    def _backpropagate(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        check_names(self.store.net, given)
        self._has_backpropagated = True
        seeds = {node.name: 1.0 for node in self.nodes if isinstance(node.layer, Loss)} | dict(given)
        own = {self._pieces[name]: seed for name, seed in seeds.items() if name in self._pieces}
        found = self.recording.backpropagate(own, self.request.reverse or "backward")
        values = {name: found[piece] for name, piece in self._pieces.items() if piece in found}
        return values | {name: gradient for name, gradient in found.items() if name in self.store.parameters}

    def _total_metrics(self, loss: Tensor | None) -> Metrics:
        """Losses add up over the ranks. Reports are averaged, by their counts or else by the size of the parts."""
        recording, whole = self.recording, self._whole.recording
        terms: dict[str, list[Any]] = {"loss": [0.0 if loss is None else loss]} if self.has_loss else {}
        for key, (node, report) in metric_sources(whole, self.has_loss).items():
            is_counted = report is not None and whole.calls[node].reports[report][1] is not None
            if (part := recording.working.get(node.name)) is None:
                terms[key] = [0.0, 0.0] if is_counted else [0.0]
            elif report is None:
                terms[key] = [recording.values[part.name]]
            else:
                value, count = recording.calls[part].reports[report]
                share = part.rank_slice.size / part.rank_slice.whole if part.rank_slice else 1
                terms[key] = [value * share] if count is None else [np.where(count > 0, value * count, 0), count]
        flat = [as_tensor(term) for each in terms.values() for term in each]
        totals, metrics = iter(self._messages.total(*flat) if flat else ()), {}
        for key, each in terms.items():
            value, count = next(totals), next(totals) if each[1:] else None
            metrics[key] = (value if count is None else np.where(count > 0, value / count, 0), count)
        return metrics


@dataclass(frozen=True)
class Traffic:
    """In one training step: the bytes of each bucket of gradients, and those that cross bridges going forward."""

    buckets: list[int]
    bridged: int


def rewired(net: Topology, size: int, ranks: int) -> tuple[Rewiring, Traffic]:
    """For training on batches of `size`, shared as a stream shares them."""
    shapes = tuple((name, (size, *source.shape)) for name, source in net.inputs.items())
    shares = (tuple(len(share_of(size, rank, ranks)) for rank in range(ranks)),) * len(shapes)
    placement = Placement(net, ranks)
    whole, rewiring = uncut_and_rewired(
        placement, Request("train", shapes, reverse="backward", shares=shares), Algorithm()
    )
    buckets = fill_buckets(
        net, whole.nodes, [name for name in whole.gradient_names if name not in placement.parameters]
    )
    return rewiring, Traffic(
        [sum(4 * math.prod(net.variables[name].slot.shape) for name in names) for _, names in buckets],
        sum(4 * math.prod(rewiring.shapes[p.name]) for p in rewiring.parts if isinstance(p.layer, BridgeSrc)),
    )
