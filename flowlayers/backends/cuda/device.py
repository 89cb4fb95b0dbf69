"""A GPU as a Device. All its work is queued, in order, on one CUDA stream."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from flowlayers.backends.cuda.compiling import Launch, function_for
from flowlayers.backends.cuda.driver import Array, Card, Graph, PackedLaunch, Stream, allocating
from flowlayers.backends.cuda.launches import launches
from flowlayers.backends.cuda.tiling import Sizes
from flowlayers.backends.cuda.uploading import Staging, Uploaded, Uploader
from flowlayers.compiler.device import Device
from flowlayers.compiler.kernels import Operation
from flowlayers.compiler.views import View, channels_last

MAX_MEMSET_VALUES = 4
"""Up to this many floats are written by memsets, whose values travel with the call."""


class LaunchSequence:
    """The launches between two calls to the host. It keeps alive the memory that they use."""

    def __init__(self, launches: list[PackedLaunch], operations: Sequence[Operation]) -> None:
        self.launches = launches
        self._memory = [buffer.storage for each in operations for buffer in (*each.reads, *each.writes)]
        self.graphs: dict[tuple[LaunchSequence, ...], Graph | None] = {}
        """By the sequences that were started together with it. None stands for those that have run once."""


class _Held(threading.local):
    sequences: list[LaunchSequence] | None = None


class Gpu(Device):
    queues_work = True
    weights_channels_last = True
    splits_biased_sums = True
    max_padding_overhead = 4.0  # The other way takes a launch for each tap.

    def __init__(self, card: Card, precision: str, opener: Callable[[int, int, str], Device]) -> None:
        """`opener` opens the same card again when the device is unpickled."""
        self.card, self.precision, self._opener = card, precision, opener
        self.uses_tensor_cores = precision == "tf32" and card.capability >= (8, 0)
        self._uses_graphs = os.environ.get("FLOWLAYERS_CUDA_GRAPHS") != "0"
        self._tables: weakref.WeakValueDictionary[tuple[str, bytes], Array] = weakref.WeakValueDictionary()
        self._held = _Held()
        with allocating(card, "a CUDA context"):
            self._stream = Stream(card)
            self._staging = Staging(card, self._stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._opener, (self.card.number, 0, self.precision)

    def __str__(self) -> str:
        precision = ", tf32" if self.uses_tensor_cores else ", which lacks tf32" if self.precision == "tf32" else ""
        return f"cuda:{self.card.number} ({self.card.name}{precision})"

    def allocate(self, size: int, fill: float) -> Array:
        with allocating(self.card, f"{4 * size / 2**20:,.0f} MiB more"):
            storage = Array.empty(self.card, size, np.float32)
            if size:
                self._stream.fill(storage, fill)
        return storage

    def write(self, view: View, values: Any) -> None:
        storage, size = view.buffer.storage, view.buffer.size
        with self.card:
            self.flush()
            if isinstance(values, Uploaded) and values.slot.card is self.card and _takes_uploads(view, values):
                values.slot.empty_into(storage, view.dtype, self._stream)
            elif size > MAX_MEMSET_VALUES or view.dtype != np.float32:
                self._staging.write(view, values)
            else:
                view.over(staged := np.empty(size, np.float32))[...] = values
                for index, value in enumerate(staged.tolist()):
                    self._stream.fill(storage[index : index + 1], value)

    def read(self, view: View) -> np.ndarray:
        with self.card:
            self.flush()
            return view.over(self._stream.download(view.buffer.storage[: view.buffer.size])).copy()

    def wait(self) -> None:
        with self.card:
            self.flush()
            self._stream.synchronize()

    def uploader(self, fields: Collection[str], depth: int) -> Uploader:
        # Besides those that wait, one batch is being filled, one is handed over and one is being read.
        return Uploader(self.card, fields, ring=depth + 3)

    def depth_splits(self, stack: int, rows: int, columns: int, depth: int) -> int:
        return Sizes(stack, rows, columns, depth, self.card.multiprocessors).best_splits()

    def run_length(self, length: int, columns: int) -> int:
        """A whole block shares a run, so runs can be long. That saves launches."""
        return length if length <= 1024 else 256

    def bind(self, operations: Sequence[Operation]) -> Callable[[], None]:
        with allocating(self.card, "its kernels and their tables"):
            planned = launches(operations, self.card.multiprocessors, self.uses_tensor_cores)
            sequence = LaunchSequence([self._pack(launch) for launch in planned if launch.blocks], operations)

        def run() -> None:
            if self._held.sequences is not None:
                self._held.sequences.append(sequence)
            else:
                with self.card:
                    self._start([sequence])

        return run

    @contextlib.contextmanager
    def batched_launches(self) -> Iterator[None]:
        self.flush()
        outer, self._held.sequences = self._held.sequences, []
        try:
            yield
        finally:
            try:
                self.flush()
            finally:
                self._held.sequences = outer

    def flush(self) -> None:
        if sequences := self._held.sequences:
            self._held.sequences = []
            with self.card:
                self._start(sequences)

    def _start(self, sequences: Sequence[LaunchSequence]) -> None:
        """They run as plain launches the first time, since many run only once, and as one graph from then on."""
        graphs, rest = sequences[0].graphs, tuple(sequences[1:])
        if graph := graphs.get(rest):
            graph.start(self._stream)
            return
        packed = [launch for sequence in sequences for launch in sequence.launches]
        if rest in graphs and len(packed) > 1 and self._uses_graphs:
            with allocating(self.card, "a CUDA graph"):
                graph = graphs[rest] = Graph(self.card, packed)
            graph.start(self._stream)
        else:
            graphs[rest] = None
            for launch in packed:
                launch.start(self._stream)

    def _pack(self, launch: Launch) -> PackedLaunch:
        arguments = [self._table(each) if isinstance(each, np.ndarray) else each for each in launch.flat_arguments()]
        return PackedLaunch(function_for(self.card, launch), launch.blocks, arguments)

    def _table(self, values: np.ndarray) -> Array:
        """A copy on the device. Layers of one shape have equal tables, and share them."""
        values = np.ascontiguousarray(values)
        key = values.dtype.name, hashlib.sha256(values.data).digest()
        if (table := self._tables.get(key)) is None:
            table = self._tables[key] = Array.empty(self.card, values.size, values.dtype)
            if values.size:
                self._stream.upload(table, values)
        return table


def _takes_uploads(view: View, values: Uploaded) -> bool:
    fits = values.shape == view.shape and values.slot.pinned.dtype in (np.uint8, view.dtype)
    return fits and view.is_dense(channels_last(len(view.shape)))
