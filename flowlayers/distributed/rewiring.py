"""The pass that cuts a net into parts, and inserts the layers that carry values between them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from flowlayers.distributed.placement import Placement, is_dense
from flowlayers.layers.call import RankSlice
from flowlayers.layers.layer import Layer
from flowlayers.layers.passing import Split
from flowlayers.layers.shaping import Concat, Slice
from flowlayers.net.node import LayerNode
from flowlayers.net.ranks import Spread
from flowlayers.tensor.shapes import FLOAT, Shape
from flowlayers.tensor.tensor import Tensor

Pieces = dict[int, str]
"""For each rank that has some of a value, the name of that piece."""


class BridgeSrc(Layer):
    """Sends x to the rank `peer`, and takes its gradient from there. No model file holds a bridge."""

    peer: int

    def shape(self, x: Shape) -> Shape:
        return x

    def forward(self, call: Any, x: Tensor) -> Tensor:
        call.messenger.send(x, self.peer)
        return x

    def backward(self, call: Any, dy: Tensor, x: Tensor) -> Tensor:
        return call.messenger.receive(x.shape, FLOAT, self.peer)

    curvature = backward


class BridgeDst(Layer):
    """Gives the value of the shape `sizes` that the rank `peer` sent, and sends its gradient back."""

    peer: int
    sizes: Shape
    dtype: np.dtype

    takes: ClassVar[tuple[int, int | None]] = (0, 0)

    def shape(self) -> Shape:
        return self.sizes

    def forward(self, call: Any) -> Tensor:
        return call.messenger.receive(self.sizes, self.dtype, self.peer)

    def backward(self, call: Any, dy: Tensor) -> None:
        call.messenger.send(dy, self.peer)

    curvature = backward


@dataclass(frozen=True, eq=False)
class Part(LayerNode):
    """A node on one rank: a part of the net's node `origin`, or a layer that `carries` a value on its way there."""

    rank: int
    origin: LayerNode
    rank_slice: RankSlice | None = None
    carries: str | None = None

    @property
    def idle(self) -> bool:
        return bool(self.rank_slice and self.rank_slice.idle)


def piece_name(name: str, rank: int) -> str:
    return f"{name}@{rank:02}"


class Rewiring:
    """`parts` lists the nodes of all ranks in one order, in which each rank runs its own.

    In that order every BridgeSrc comes before its BridgeDst, and the backward pass meets them the other way round.
    Since a send does not wait, the earliest node that is not yet done can always run: there is no deadlock.
    """

    def __init__(
        self,
        placement: Placement,
        nodes: Sequence[LayerNode],
        values: Mapping[str, Tensor],
        shares: Mapping[str, Sequence[int]],
        shown: Sequence[str] = (),
    ) -> None:
        """`shares` has each rank's records of each input. Values that are `shown` end up shared as the first is."""
        self._placement, self._whole = placement, {name: x.shape for name, x in values.items()}
        self._types = {name: x.dtype for name, x in values.items()}
        self.parts: list[Part] = []
        self.notices: list[str] = []
        self.shapes: dict[str, Shape] = {}
        self._values: dict[str, str] = {}
        """The value of the net of which each is a piece."""
        self._first_spreads: dict[str, Spread] = {}
        self._pieces: dict[tuple[str, Spread], Pieces] = {}
        self._names: collections.Counter[str] = collections.Counter()
        self._batches = [Spread(0, tuple(sizes)) for sizes in shares.values()]
        for name, spread in zip(shares, self._batches, strict=True):
            self._give(name, spread, {rank: piece_name(name, rank) for rank in spread.holders})
        for node in nodes:
            self._origin = node
            self._cut(node)
        self.shown = {name: self._moved(name, self._batches[0]) for name in shown}
        self._insert_splits()

    def _give(self, value: str, spread: Spread, pieces: Pieces) -> None:
        self._first_spreads[value], self._pieces[value, spread] = spread, pieces
        for rank, name in pieces.items():
            self._values[name] = value
            self.shapes.setdefault(name, spread.shape(self._whole[value], rank))

    def _cut(self, node: LayerNode) -> None:
        spread = self._placement.spread(
            node, self._whole, [*map(self._first_spreads.__getitem__, node.inputs), *self._batches]
        )
        self.notices += filter(None, [self._placement.notice(node, spread)])
        dense = spread.axis == 1 and is_dense(node.layer)
        wanted = Spread(None, tuple(min(size, 1) for size in spread.sizes)) if dense else spread
        inputs, working = [self._moved(name, wanted) for name in node.inputs], {}
        for rank, size in enumerate(spread.sizes):
            name, whole = piece_name(node.name, rank), sum(spread.sizes)
            if size:
                layer = (node.layer.narrowed(size) if dense else None) or node.layer
                share = None if spread.axis is None else RankSlice(spread.axis, spread.span(rank).start, size, whole)
                sources = tuple(pieces[rank] for pieces in inputs)
                working[rank] = self._add(Part(name, layer, sources, node.parameters, rank, node, share))
            elif spread.axis == 0:
                blanks = {f"{name}/blank{k}": (1, *self._whole[source][1:]) for k, source in enumerate(node.inputs)}
                self.shapes |= blanks
                idle = RankSlice(0, 0, 1, whole, idle=True)
                self._add(Part(name, node.layer, tuple(blanks), node.parameters, rank, node, idle))
        for index, value in enumerate(node.outputs):
            self._give(value, spread, {rank: outputs[index] for rank, outputs in working.items()})

    def _moved(self, value: str, wanted: Spread) -> Pieces:
        """Each holder cuts or copies its piece, bridges carry the parts, and each receiver joins its own."""
        if (value, wanted) in self._pieces:
            return self._pieces[value, wanted]
        source = self._first_spreads[value]
        routes = {
            (sender, receiver): name
            for sender, piece in self._pieces[value, source].items()
            for receiver, name in self._scattered(value, piece, sender, source, wanted).items()
        }
        crossing = [(sender, receiver) for sender, receiver in routes if sender != receiver]
        for sender, receiver in crossing:
            self._insert(value, f"to{receiver:02}", sender, BridgeSrc(receiver), routes[sender, receiver])
        for sender, receiver in crossing:
            bridge = BridgeDst(sender, self.shapes[routes[sender, receiver]], self._types[value])
            (routes[sender, receiver],) = self._insert(value, f"from{sender:02}", receiver, bridge)
        pieces = self._pieces[value, wanted] = {}
        for receiver in wanted.holders:
            arrived = [routes[sender, receiver] for sender in source.holders if (sender, receiver) in routes]
            if len(arrived) > 1:
                arrived = list(self._insert(value, "concat", receiver, Concat(source.axis or 0), *arrived))
            (pieces[receiver],) = arrived
        return pieces

    def _scattered(self, value: str, piece: str, sender: int, source: Spread, wanted: Spread) -> Pieces:
        spans = {receiver: wanted.span(receiver) for receiver in wanted.holders}
        if wanted.axis is not None and wanted.axis == source.axis:
            own = source.span(sender)
            overlaps = {
                receiver: range(max(span.start, own.start), min(span.stop, own.stop))
                for receiver, span in spans.items()
            }
            spans = {receiver: span for receiver, span in overlaps.items() if span}
        if len(spans) == 1:
            return dict.fromkeys(spans, piece)
        layer: Layer = Split(len(spans))
        if wanted.axis is not None:
            layer = Slice(points=tuple(itertools.accumulate(map(len, spans.values())))[:-1], axis=wanted.axis)
        return dict(zip(spans, self._insert(value, type(layer).__name__.lower(), sender, layer, piece), strict=True))

    def _insert_splits(self) -> None:
        """A piece that several nodes read goes through a Split."""
        parts, self.parts = self.parts, []
        readers = collections.Counter(name for part in parts for name in part.inputs)
        copies: dict[str, Iterator[str]] = {}
        for part in parts:
            self._origin = part.origin
            for name in part.inputs:
                if readers[name] > 1 and name not in copies:
                    outputs = self._insert(self._values[name], "split", part.rank, Split(readers[name]), name)
                    copies[name] = iter(outputs)
            inputs = tuple(next(copies[name]) if name in copies else name for name in part.inputs)
            self.parts.append(replace(part, inputs=inputs))

    def _insert(self, value: str, role: str, rank: int, layer: Layer, *inputs: str) -> tuple[str, ...]:
        self._names[stem := piece_name(f"{value}/{role}", rank)] += 1
        name = stem if self._names[stem] == 1 else f"{stem}~{self._names[stem]}"
        outputs = self._add(Part(name, layer, inputs, {}, rank, self._origin, carries=value))
        self._values |= dict.fromkeys(outputs, value)
        return outputs

    def _add(self, part: Part) -> tuple[str, ...]:
        self.parts.append(part)
        self.shapes |= part.output_shapes(self.shapes)
        return part.outputs
