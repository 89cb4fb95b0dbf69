"""One rank's plan of a partitioned net."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from flowlayers.compiler.sketch import Sketch
from flowlayers.compiler.views import Buffer, View, channels_last
from flowlayers.distributed.buckets import Buckets
from flowlayers.distributed.messages import Messages
from flowlayers.distributed.placement import Placement
from flowlayers.distributed.rank_recording import PartRecording
from flowlayers.distributed.rewiring import Rewiring, piece_name
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import Plan, Request, metric_sources
from flowlayers.net.store import Store
from flowlayers.tensor.tensor import Tensor


def sketched(placement: Placement, request: Request, algorithm: Algorithm) -> tuple[Plan, Rewiring]:
    """The plan of the uncut net, which takes no memory and cannot run, and the net as it is rewired."""
    whole = Plan(Store(placement.net, Sketch()), replace(request, shares=()), algorithm, fuse=True)
    shares = {name: sizes for (name, _), sizes in zip(request.shapes, request.shares, strict=True)}
    return whole, Rewiring(placement, whole.nodes, whole.recording.shapes, shares, request.outputs)


class PartPlan(Plan):
    """`inputs` and `outputs` hold this rank's records. The metrics are those of the whole batch on every rank.

    In training they are ready only after `reverse`, so that the ranks need not wait for each other in between.
    """

    recording: PartRecording

    def __init__(self, placement: Placement, store: Store, request: Request, algorithm: Algorithm, fuse: bool) -> None:
        self._placement = placement
        super().__init__(store, request, algorithm, fuse)

    def _record(self, algorithm: Algorithm, fuse: bool) -> None:
        request, store, program, rank = self.request, self._store, self._program, self._store.ranks.rank
        whole, rewiring = sketched(self._placement, request, algorithm)
        self.has_loss, self.classifiers = whole.has_loss, whole.classifiers
        self.inputs = {
            name: View.dense((sizes[rank], *shape[1:]), channels_last(len(shape)))
            for (name, shape), sizes in zip(request.shapes, request.shares, strict=True)
        }
        wire = Messages(program, store.ranks)
        buckets = Buckets(store.net, whole.nodes, [n for n in whole.gradients if n not in store.spreads], program, wire)
        shown = {name: pieces.get(rank) for name, pieces in rewiring.shown.items()}
        self.recording = recording = PartRecording(
            whole.recording,
            [part for part in rewiring.parts if part.rank == rank],
            rewiring.shapes,
            wire,
            buckets,
            program=program,
            sources={piece_name(name, rank): view for name, view in self.inputs.items()} | store.parameters,
            state=self._state,
            training=request.phase == "train",
            fuse=fuse,
            shown=shown.values(),
        )
        self.outputs = {
            name: recording.values[piece].stored()
            if piece
            else View.dense((0, *whole.outputs[name].shape[1:]), buffer=Buffer(0))
            for name, piece in shown.items()
        }
        loss = algorithm._loss(recording)
        if loss is not None:
            loss.stored()
        self.cut = len(program.operations)
        gradients = algorithm._reverse(recording, request.reverse, {}, False) if request.reverse else {}
        buckets.start_after(-1, gradients)
        self.metric_tables = [self._table(self._total_metrics(whole, loss, wire))]
        gradients = gradients | buckets.totals()
        if request.reverse is None:
            self.cut = len(program.operations)
        for name in whole.gradients:
            view = self.gradients[name] = store.companion(request.reverse or "", name)
            program.deliver(view, gradients.get(name, program.full(view.shape, 0)))

    def _total_metrics(self, whole: Plan, loss: Tensor | None, wire: Messages) -> dict[str, tuple[Any, Any]]:
        """Losses add up over the ranks. Reports are averaged, by their counts or else by the size of the parts."""
        recording, zero = self.recording, self._program.full((), 0)
        terms: dict[str, list[Any]] = {"loss": [zero if loss is None else loss]} if whole.has_loss else {}
        for key, (node, report) in metric_sources(whole.recording, whole.has_loss).items():
            counted = report is not None and whole.recording.calls[node].reports[report][1] is not None
            if (part := recording.working.get(node.name)) is None:
                terms[key] = [zero] * (1 + counted)
            elif report is None:
                terms[key] = [recording.values[part.name]]
            else:
                value, count = recording.calls[part].reports[report]
                share = part.portion.size / part.portion.whole if part.portion else 1
                terms[key] = [value * share] if count is None else [np.where(count > 0, value * count, 0), count]
        totals = iter(wire.total(*(term for each in terms.values() for term in each)) if terms else ())
        metrics = {}
        for key, each in terms.items():
            value, count = next(totals), next(totals) if each[1:] else None
            metrics[key] = (value if count is None else np.where(count > 0, value / count, 0), count)
        return metrics
