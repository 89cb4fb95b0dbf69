"""A stream as PyTorch's `IterableDataset`. This is the only module that imports torch, and `Stream.torch` loads it."""

import contextlib
import dataclasses
import importlib
import json
import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from flowlayers.checks import whole
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.batch import Batch
from flowlayers.stream.batches import Batches

try:
    torch: Any = importlib.import_module("torch")
except ImportError as error:
    raise SettingError(f"stream.torch() needs PyTorch ({error}); run: pip install torch") from None

_IterableDataset: Any = torch.utils.data.IterableDataset
_REQUEST_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class _Start:
    """Where an iteration starts: at the top of `epoch`, or at `position`. If that is past the epoch, it is empty."""

    epoch: int
    position: dict[str, Any] | None = None


class _SharedStart:
    """The start of the next iteration, in memory that is shared with a DataLoader's workers, persistent ones too.

    The caller makes numbered requests, and an iteration reports on the request that it follows. So a worker that is
    still finishing an abandoned epoch cannot undo a later request.
    """

    def __init__(self) -> None:
        self._request = torch.zeros(_REQUEST_BYTES, dtype=torch.uint8).share_memory_()
        self._numbers = torch.zeros(4, dtype=torch.int64).share_memory_()
        """The latest request, the last one that a worker followed, the last one that was finished, and its epoch."""
        self.request(_Start(0))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has memory of its own, which its own workers must see too."""
        vars(self).update({name: tensor.share_memory_() for name, tensor in state.items()})

    @property
    def number(self) -> int:
        return int(self._numbers[0])

    @property
    def is_in_worker(self) -> bool:
        return int(self._numbers[1]) == self.number

    def request(self, start: _Start) -> None:
        text = json.dumps([start.epoch, start.position]).encode().ljust(_REQUEST_BYTES)
        self._request.numpy()[:] = np.frombuffer(text, np.uint8)
        self._numbers[0] += 1

    def get(self) -> _Start:
        number, _, finished, epoch = self._numbers.tolist()
        return _Start(epoch + 1) if finished == number else _Start(*json.loads(self._request.numpy().tobytes()))

    def report_worker(self) -> None:
        self._numbers[1] = self.number

    def report_finished(self, number: int, epoch: int) -> None:
        if number == self.number:
            self._numbers[3], self._numbers[2] = epoch, number


class TorchDataset(_IterableDataset):
    """Yields a stream's batches as dicts of tensors that share their memory. `Stream.torch` makes one.

    Each iteration gives one epoch, and the one after a finished iteration gives the next epoch. An iteration that
    is abandoned moves nothing: the next one starts where it did.
    """

    def __init__(self, stream: Any, workers: int | None, shard: bool) -> None:
        self._stream, self._shards = stream, shard and stream.source.settings.world_size == 1
        self._workers = None if workers is None else whole("workers", workers, 1)
        self._start = _SharedStart()
        self._latest: Batches | None = None
        """The run of the latest iteration in this process, unless a later request has replaced it."""
        self._loaded_number: int | None = None
        self._group: tuple[int, int] | None = None

    def __len__(self) -> int:
        """Returns the batches in a whole epoch, which are as many on every rank."""
        return len(self._stream)

    def __bool__(self) -> bool:
        """A dataset has batches, also if its stream cannot count them."""
        return True

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if (worker := torch.utils.data.get_worker_info()) is not None:
            # The stream's threads already use this rank's CPUs, and one run keeps the batches in their order.
            if worker.id > 0:
                return iter(())
            self._start.report_worker()
        self._latest = None
        return self._batches(self._start.number, self._start.get())

    def __getstate__(self) -> dict[str, Any]:
        """A spawned DataLoader worker is in no process group, so it takes this process's rank with it."""
        return vars(self) | {"_latest": None, "_group": _process_group() or self._group}

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next iteration. In the epoch of a state just loaded, it still starts from there."""
        epoch, start = whole("the epoch", epoch, 0), self._start.get()
        # A state from after an epoch's last batch names the next epoch, though its loop may resume in the last one.
        has_just_ended = (
            self._loaded_number == self._start.number
            and start.position is not None
            and (start.position["epoch"], start.position["step"]) == (epoch + 1, 0)
        )
        self._request(_Start(epoch, start.position if epoch == start.epoch or has_just_ended else None))

    def state_dict(self) -> dict[str, Any]:
        """Returns the stream's position after the batches that have been taken. It is the same on every rank."""
        if self._start.is_in_worker and torch.utils.data.get_worker_info() is None:
            raise SettingError(
                "state_dict() cannot know how many batches the loop has taken, as a DataLoader's worker has read "
                "ahead; loop over the dataset itself, which has threads of its own, or between epochs call set_epoch "
                "with the next one first"
            )
        if self._latest is not None:
            return self._latest.position
        if (start := self._start.get()).position is not None:
            return start.position
        with self._own_stream().epoch(start.epoch, workers=1) as batches:
            return batches.position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration give the rest of the epoch `state["epoch"]`, on any number of ranks."""
        with self._own_stream().run(epochs=0, start=state, workers=1) as batches:  # It refuses another stream's state.
            position = batches.position
        self._request(_Start(position["epoch"], position))
        self._loaded_number = self._start.number

    def _request(self, start: _Start) -> None:
        self._start.request(start)
        self._latest = None

    def _own_stream(self) -> Any:
        """Returns this rank's stream. The rank is looked up late, as the process group may start after the dataset."""
        if self._shards:
            rank, ranks = _process_group() or self._group or _launched_rank()
            if (rank, ranks) != (self._stream.source.settings.rank, self._stream.source.settings.world_size):
                self._stream = self._stream.with_settings(rank=rank, world_size=ranks)
        return self._stream

    def _batches(self, number: int, start: _Start) -> Iterator[dict[str, Any]]:
        stream = self._own_stream()
        if start.position is None:
            batches = stream.epoch(start.epoch, workers=self._workers)
        else:
            batches = stream.run(epochs=start.epoch + 1, start=start.position, workers=self._workers)
        is_finished = False
        with batches:
            self._latest = batches
            for batch in batches:
                # A loop that counts to len() never asks for the end.
                if is_finished := operator.length_hint(batches, -1) == 0:
                    self._start.report_finished(number, start.epoch)
                yield {name: _as_tensor(_field(batch, name)) for name in batch}
        if not is_finished:
            self._start.report_finished(number, start.epoch)


def _process_group() -> tuple[int, int] | None:
    group = torch.distributed
    return (group.get_rank(), group.get_world_size()) if group.is_available() and group.is_initialized() else None


def _launched_rank() -> tuple[int, int]:
    """Returns the rank and the number of ranks that torchrun states, or (0, 1)."""
    rank, ranks = os.environ.get("RANK"), os.environ.get("WORLD_SIZE", "1")
    if rank is None and ranks == "1":
        return 0, 1
    if rank is None or not (rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)):
        raise SettingError(
            f"the environment has RANK={rank} and WORLD_SIZE={ranks}, which name no rank; start the process group "
            "before the loop, or give stream.torch(shard=False)"
        )
    return int(rank), int(ranks)


def _field(batch: Batch, name: str) -> Any:
    """Returns a field in its run's dtype, or else as it came, since a field that the loop ignores must not end it."""
    with contextlib.suppress(DataError):
        return batch[name]
    return dataclasses.replace(batch, _dtypes=None)[name]


def _as_tensor(value: Any) -> Any:
    """Converts an array of numbers to a tensor, and any other array to a list of its records' values."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "buifc":
        return [_as_tensor(each) for each in value] if value.dtype.hasobject and value.ndim else value.tolist()
    # PyTorch has no tensors that are read-only, run backwards, or have the other byte order.
    if not (value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0):
        value = value.astype(value.dtype.newbyteorder("="), order="K")
    return torch.from_numpy(value)
