"""Records what a program sends to and takes from other ranks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from flowlayers.compiler.kernels import HostCall
from flowlayers.compiler.program import Program
from flowlayers.compiler.views import Buffer, Shape, View, dense_strides
from flowlayers.net.ranks import Pending, Ranks
from flowlayers.tensor.tensor import Tensor


class _Message:
    """One buffer on its way. A CPU's memory is sent where it lies, and a GPU's through a copy on the host."""

    def __init__(self, program: Program, ranks: Ranks, buffer: Buffer, begin: Callable[[np.ndarray], Pending]) -> None:
        self._program, self._ranks, self._begin = program, ranks, begin
        self._view, self._arrives = View.dense((buffer.size,), buffer=buffer), True
        self._record(self._start)

    def record_nudge(self) -> None:
        self._record(self._nudge)

    def record_finish(self, arrives: bool) -> None:
        self._arrives = arrives
        self._record(self._finish)

    def _record(self, call: Callable[[], None]) -> None:
        self._program.operations.append(HostCall(call, [self._view.buffer], [self._view.buffer]))

    def _start(self) -> None:
        storage = self._view.buffer.storage
        self._array = storage if isinstance(storage, np.ndarray) else self._program.device.read(self._view)
        self._pending = self._begin(self._array)

    def _nudge(self) -> None:
        self._pending()

    def _finish(self) -> None:
        self._ranks.wait(self._pending)
        if self._arrives and self._array is not self._view.buffer.storage:
            self._program.device.write(self._view, self._array)


class Messages:
    """A sent buffer is in use until `settle`, and one that is being summed until its total is asked for."""

    def __init__(self, program: Program, ranks: Ranks) -> None:
        self._program, self._ranks = program, ranks
        self._sent: list[_Message] = []
        self._summing: list[_Message] = []

    def send(self, x: Tensor, rank: int) -> None:
        copy = self._program.empty(x.shape)
        self._program.assign((copy, x))
        self._sent.append(self._start(copy.stored().buffer, lambda array: self._ranks.start_send(array, rank)))

    def receive(self, shape: Shape, rank: int) -> Tensor:
        x = self._program.empty(shape)
        self._start(x.stored().buffer, lambda array: self._ranks.start_receive(array, rank)).record_finish(True)
        return x

    def settle(self) -> None:
        """Waits until all that was sent has left. MPI may move a long message only while its sender calls in."""
        while self._sent:
            self._sent.pop(0).record_finish(False)

    def total(self, *values: Tensor) -> list[Tensor]:
        return self.start_total(values)()

    def start_total(self, values: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Packs the values into one message. The result waits for their sums over the ranks, and gives them."""
        *offsets, size = itertools.accumulate((value.size for value in values), initial=0)
        buffer = Buffer(size)
        packed = [
            self._program.tensor(View(buffer, offset, value.shape, dense_strides(value.shape)))
            for offset, value in zip(offsets, values, strict=True)
        ]
        for pair in zip(packed, values, strict=True):
            self._program.assign(pair)
        self._summing.append(message := self._start(buffer, self._ranks.start_sum))

        def finish() -> list[Tensor]:
            self._summing.remove(message)
            message.record_finish(True)
            return packed

        return finish

    def nudge(self) -> None:
        """Lets MPI move on the sums that are under way; it has no thread of its own for that."""
        if self._summing:
            self._summing[-1].record_nudge()

    def _start(self, buffer: Buffer, begin: Callable[[np.ndarray], Pending]) -> _Message:
        return _Message(self._program, self._ranks, buffer, begin)
