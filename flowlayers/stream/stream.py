"""The Stream class, which describes a source, its parsers and a Prefetch, and can be run any number of times."""

import contextlib
import dataclasses
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import trio

from flowlayers.checks import one_of, whole
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.batches import AsyncBatches, Batches, run_in_trio
from flowlayers.stream.buffers import BufferPool
from flowlayers.stream.interfaces import DataLayer, Parser, reader_of, transform_of
from flowlayers.stream.order import Order
from flowlayers.stream.pipeline import Pipeline, Prefetch
from flowlayers.stream.position import Cursor, identify, read_position
from flowlayers.stream.sequential import SequentialPipeline
from flowlayers.stream.statistics import Trace
from flowlayers.threads import cpus_per_rank

PREPROCESSING_VERSION = 1
Position = Mapping[str, Any]
TracePath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Stream:
    """A data pipeline, made with `source | parser | ... | Prefetch()`. Between runs it holds only spare memory.

    Its batches depend on the data, the settings and the epoch, and never on timing or the number of workers.
    """

    source: DataLayer
    parsers: tuple[Parser, ...] = ()
    prefetch: Prefetch | None = None

    def __or__(self, layer: Parser | Prefetch) -> "Stream":
        if not isinstance(layer, Parser | Prefetch):
            raise SettingError(f"after | comes a parser or a Prefetch, not {layer!r}; wrap a function in parsers.Map")
        if self.prefetch is not None:
            raise SettingError(f"Prefetch ends a stream, so {type(layer).__name__} cannot come after it")
        if isinstance(layer, Prefetch):
            return dataclasses.replace(self, prefetch=layer)
        return dataclasses.replace(self, parsers=(*self.parsers, layer))

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __bool__(self) -> bool:
        """A stream has batches, also if it cannot count them."""
        return True

    @property
    def batch_size(self) -> int:
        """Records in a batch, over all ranks."""
        return self.source.settings.batch_size

    @property
    def steps_per_epoch(self) -> int:
        """Batches in every epoch, on every rank."""
        return self._order.steps

    @property
    def classes(self) -> Sequence[str] | None:
        """The name of each label, if the source knows them."""
        return getattr(self.source, "classes", None)

    def epoch(self, number: int, *, workers: int | None = None) -> Batches:
        """Returns the batches of one epoch, for a plain `for` loop."""
        first = Cursor(whole("the epoch", number, 0))
        pipeline = self._pipeline(first, first.epoch + 1, workers, time.perf_counter, None)
        return Batches(pipeline, lambda: self._identity)

    def run(
        self,
        epochs: int | None = 1,
        *,
        workers: int | None = None,
        start: Position | None = None,
        trace: TracePath | None = None,
    ) -> Batches:
        """Starts the stream. Use the result in a `with` block.

        epochs: the total, also on resume. None is endless.
        workers: threads that parse. The default is this rank's share of the CPUs.
        start: the `position` of an earlier run. The records before it are not read.
        trace: a file to write a timeline to, for Perfetto or chrome://tracing.
        """
        pipeline = self._pipeline(*self._span(epochs, start), workers, time.perf_counter, trace)
        return Batches(pipeline, lambda: self._identity)

    @contextlib.asynccontextmanager
    async def open(
        self,
        epochs: int | None = 1,
        *,
        workers: int | None = None,
        start: Position | None = None,
        trace: TracePath | None = None,
    ) -> AsyncIterator[AsyncBatches]:
        """Starts the stream as `run` does, but as tasks of the caller's trio loop, which end with the block."""
        clock = trio.lowlevel.current_clock().current_time
        pipeline = self._pipeline(*self._span(epochs, start), workers, clock, trace)
        async with run_in_trio(pipeline, lambda: self._identity) as batches:
            yield batches

    def torch(self, *, workers: int | None = None, shard: bool = True) -> Any:
        """Returns a PyTorch `IterableDataset` of this stream's batches, as dicts of tensors that share their memory.

        It has `len`, `set_epoch`, `state_dict` and `load_state_dict`, and needs no DataLoader.

        workers: threads that parse. The default is this rank's share of the CPUs.
        shard: whether each rank takes only its slice of every batch, by the process group or by torchrun's variables.
            A source that was given a `world_size` keeps its own.
        """
        from flowlayers.stream.torch_dataset import TorchDataset

        one_of("shard", shard, (False, True))
        return TorchDataset(self, workers, shard)

    def with_settings(self, **changes: Any) -> "Stream":
        """Returns the same stream with other settings of its source, such as `rank=` and `world_size=`."""
        return dataclasses.replace(self, source=self.source.with_settings(**changes))

    def reseeded(self, seed: int) -> "Stream":
        """Returns the same stream with another order and other random draws. A split keeps its records."""
        return self.with_settings(seed=seed)

    def for_evaluation(self) -> "Stream":
        """Returns the same stream, but a skipped record shortens its batch, so that no other counts twice."""
        return self.with_settings(refill=False)

    def preprocessing(self) -> dict[str, Any]:
        """Describes what the image parsers do when nothing is random, as JSON values for `parsers.prepare`."""
        fields: dict[str, Any] = {}
        mapped: list[str] = []
        for transform in map(transform_of, self.parsers):
            fields |= transform.preprocessing(self.source)
            if transform.runs_user_code:  # It cannot be stored, so only its fields are listed. "*" means any field.
                mapped += transform.fields or ["*"]
        return {"version": PREPROCESSING_VERSION, "fields": fields} | ({"mapped": mapped} if mapped else {})

    @cached_property
    def _order(self) -> Order:
        if reader_of(self.source).sequential and (size := self.source.settings.epoch_size):
            return Order(size, self.source.settings)
        if len(self.source) == 0:
            raise DataError(f"{self.source!r} holds no records")
        return Order(len(self.source), self.source.settings, reader_of(self.source).groups())

    @cached_property
    def _buffers(self) -> BufferPool:
        """The pool is kept between runs, so that a loop over `epoch` does not page its memory in each time."""
        return BufferPool()

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return identify(self.source, self.parsers)

    @property
    def _known_steps(self) -> int | None:
        """The batches in an epoch, unless only reading a sequential source to its end tells."""
        is_open_ended = reader_of(self.source).sequential and not self.source.settings.epoch_size
        return None if is_open_ended else self.steps_per_epoch

    def _span(self, epochs: int | None, start: Position | None) -> tuple[Cursor, int | None]:
        first = Cursor(0) if start is None else read_position(start, self._known_steps, self._identity)
        return first, None if epochs is None else whole("epochs", epochs, 0)

    def _pipeline(
        self, first: Cursor, epochs: int | None, workers: int | None, clock: Callable[[], float], path: TracePath | None
    ) -> Pipeline:
        workers = cpus_per_rank() if workers is None else whole("workers", workers, 1)
        source, parsers, prefetch = self.source, self.parsers, self.prefetch or Prefetch()
        order = None if self._known_steps is None else self._order
        trace = None if path is None else Trace(path, clock())
        if order is None or reader_of(source).sequential:
            return SequentialPipeline(source, parsers, prefetch, self._buffers, first, epochs, workers, clock, trace)
        return Pipeline(source, parsers, prefetch, order, self._buffers, first, epochs, workers, clock, trace)
