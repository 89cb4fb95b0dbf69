"""Records what a graph sends to and takes from other ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowlayers.compiler.device import Device
from flowlayers.compiler.views import View
from flowlayers.net.ranks import Pending, Ranks
from flowlayers.tensor.effects import CallHost, Pack
from flowlayers.tensor.graph import record
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class _Transfer:
    """The host's side of one message. A CPU's memory is sent where it lies, and a GPU's through a copy on the host."""

    def __init__(self, ranks: Ranks, begin: Callable[[np.ndarray], Pending], arrives: bool) -> None:
        self._ranks, self._begin, self._arrives = ranks, begin, arrives

    def start(self, device: Device, view: View) -> None:
        storage = view.buffer.storage
        self._array = storage if isinstance(storage, np.ndarray) else device.read(view)
        self._pending = self._begin(self._array)

    def poll(self, device: Device, view: View) -> None:
        self._pending()

    def finish(self, device: Device, view: View) -> None:
        self._ranks.wait(self._pending)
        if self._arrives and self._array is not view.buffer.storage:
            device.write(view, self._array)


class Messages:
    """A sent buffer is in use until `finish_sending`, and one that is being summed until its total is asked for."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sending: list[tuple[Any, _Transfer]] = []
        self._summing: list[tuple[Any, _Transfer]] = []

    def send(self, x: Tensor, rank: int) -> None:
        transfer = _Transfer(self._ranks, lambda array: self._ranks.start_send(array, rank), arrives=False)
        self._sending.append((_started(transfer, Pack((x.shape,), channels_last=True), [x]), transfer))

    def receive(self, shape: Shape, dtype: np.dtype, rank: int) -> Tensor:
        transfer = _Transfer(self._ranks, lambda array: self._ranks.start_receive(array, rank), arrives=True)
        buffer = _started(transfer, Pack((shape,), channels_last=True), [])
        return buffer.apply(CallHost(transfer.finish)).item_of(0, shape, dtype)

    def finish_sending(self) -> None:
        """Waits until all that was sent has left. MPI may move a long message only while its sender calls in."""
        while self._sending:
            buffer, transfer = self._sending.pop(0)
            buffer.apply(CallHost(transfer.finish))

    def total(self, *values: Tensor) -> list[Tensor]:
        return self.start_total(values)()

    def start_total(self, values: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Packs the values into one message. The result waits for their sums over the ranks, and gives them."""
        transfer = _Transfer(self._ranks, self._ranks.start_sum, arrives=True)
        pack = Pack(tuple(value.shape for value in values), channels_last=False)
        self._summing.append(message := (_started(transfer, pack, [x.astype(float) for x in values]), transfer))

        def finish() -> list[Tensor]:
            self._summing = [other for other in self._summing if other is not message]
            arrived = message[0].apply(CallHost(transfer.finish))
            return [arrived.item_of(index, shape) for index, shape in enumerate(pack.shapes)]

        return finish

    def poll(self) -> None:
        """Lets MPI move on the sums that are under way; it has no thread of its own for that."""
        if self._summing:
            buffer, transfer = self._summing[-1]
            buffer.apply(CallHost(transfer.poll))


def _started(transfer: _Transfer, pack: Pack, values: Sequence[Tensor]) -> Tensor:
    return Tensor(record(pack, *(value.node for value in values))).apply(CallHost(transfer.start))
