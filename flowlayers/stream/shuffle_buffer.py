"""Draws batches from a source that can only be read in sequence, through a bounded shuffle buffer.

The records of an epoch are cut into windows of whole batches, and each window is shuffled by itself. So a batch is a
function of the data, the settings and the epoch, and resuming reads again only the window that it stopped in. The
windows of an epoch start small and double, so that the first batch needs little data.

Every rank draws every batch and takes its slice. That is how ranks agree on an epoch's end without counting first.
"""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

import numpy as np

from flowlayers.errors import DataError, SettingError
from flowlayers.stream.counter_rng import make_key, permute
from flowlayers.stream.interfaces import Sample, Sequential
from flowlayers.stream.position import Cursor, WindowStart
from flowlayers.stream.settings import Settings

_WINDOW_BYTES = 512 << 20
_FIRST_WINDOW, _UNSHUFFLED_WINDOW = 16, 256
_LAST_WINDOW = 8
"""Fewer records than this join the window before them, so that a bad one among them can be replaced."""
_SPARES = 32


@dataclass
class Draw:
    """The samples of one batch, over all ranks."""

    epoch: int
    step: int
    samples: list[Sample]
    spares: list[Sample]
    """Some samples of its window, to replace bad ones."""
    after: Cursor
    damage: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _Read:
    """A sample, the pass over the files that gave it, and the damage that was found beside it."""

    sample: Sample
    turn: int
    damage: tuple[str, ...]


class ShuffleBuffer:
    """Draws the batches of one run. `name` is the source's, for messages."""

    def __init__(self, source: Sequential, settings: Settings, name: str) -> None:
        self._source, self._settings, self._name = source, settings, name
        batch, shuffled = settings.batch_size, settings.block_size * settings.block_window
        self._most_steps = math.ceil((shuffled if settings.shuffle else _UNSHUFFLED_WINDOW) / batch)
        self._first_steps = max(2, math.ceil(_FIRST_WINDOW / batch))
        self._limit = size = settings.epoch_size
        if size is not None and settings.last_batch != "keep":
            self._limit = batch * (size // batch if settings.last_batch == "drop" else math.ceil(size / batch))

    def draws(self, start: Cursor, epochs: int | None) -> Generator[Draw]:
        """Yields the batches from `start` to the end of `epochs`. After each, it reads two of the next window."""
        with contextlib.closing(self._windows(start, epochs)) as progress:
            window = next(filter(None, progress), None)
            while window:
                following, failure = None, None
                while window:
                    yield window.popleft()
                    if following is None and failure is None:
                        try:
                            following = next(filter(None, itertools.islice(progress, 2)), None)
                        except DataError as error:  # It is raised after the batches that came before it.
                            failure = error
                if failure is not None:
                    raise failure
                window = following or next(filter(None, progress), None)

    def _windows(self, start: Cursor, epochs: int | None) -> Generator[deque[Draw] | None]:
        """Yields each window's batches once it is complete, and None after each batch's worth of reading."""
        batch = self._settings.batch_size
        least = max(_LAST_WINDOW, batch if self._settings.last_batch == "drop" else 1)
        for epoch in itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs):
            here = start.window if epoch == start.epoch else None
            step, resumed = (here.step, start.step) if here else (0, 0)
            with contextlib.closing(self._epoch(epoch, here)) as endless:
                reads = itertools.islice(endless, None if self._limit is None else max(self._limit - step * batch, 0))
                ahead: deque[_Read] = deque()
                while step == 0 or here or ahead:
                    steps, taken, size = min(step + self._first_steps, self._most_steps), list[_Read](), 0
                    while len(taken) < steps * batch and size < _WINDOW_BYTES and (some := _take(ahead, reads, batch)):
                        taken += some
                        size += sum(read.sample.nbytes for read in some)
                        yield None
                    ahead += itertools.islice(reads, max(least - len(ahead), 0))
                    if len(ahead) < least:
                        taken += _take(ahead, reads, least)
                    if here and (not taken or taken[0].sample.mark != here.mark):
                        raise self._other_data()
                    window = self._shuffled(epoch, step, taken, ahead[0] if ahead else None)
                    step, here, taken = step + len(window), None, []
                    yield self._from_step(window, resumed)

    def _epoch(self, epoch: int, start: WindowStart | None) -> Generator[_Read]:
        """Yields the samples of one pass over the files, or with an `epoch_size` of as many passes as are asked for."""
        mark = start.mark if start else None
        for turn in itertools.count(start.turn if start else 0):
            files = self._file_order(epoch, turn)
            if mark is not None:
                if mark.file not in files:
                    raise self._other_data()
                files = files[files.index(mark.file) :]
            last = None
            damage: tuple[str, ...] = ()
            with contextlib.closing(self._source.scan(files, mark)) as found:
                for each in found:
                    if isinstance(each, str):
                        damage += (each,)
                        continue
                    if last is not None:
                        yield last
                    last, damage = _Read(each, turn, damage), ()
            if last is None and mark is not None:
                raise self._other_data()
            if last is None:
                raise DataError(f"{self._name} holds no records" + "".join(f"; {text}" for text in damage[:1]))
            last.damage += damage
            yield last
            if self._limit is None:
                return
            mark = None

    def _file_order(self, epoch: int, turn: int) -> list[int]:
        settings, count = self._settings, self._source.files
        if settings.shuffle:
            return _permutation(make_key(settings.seed, "files", epoch, turn), count)
        first = 0 if self._limit is None else epoch  # Short epochs would otherwise never reach the later files.
        return [(first + number) % count for number in range(count)]

    def _shuffled(self, epoch: int, step: int, taken: list[_Read], following: _Read | None) -> deque[Draw]:
        """Returns the batches of the window that starts at `step`."""
        settings, batch = self._settings, self._settings.batch_size
        samples = [read.sample for read in taken]
        if settings.shuffle:
            samples = [
                samples[each] for each in _permutation(make_key(settings.seed, "window", epoch, step), len(taken))
            ]
        spares = samples[:: math.ceil(len(samples) / _SPARES)]
        if settings.last_batch == "wrap":
            samples += list(itertools.islice(itertools.cycle(samples), -len(samples) % batch))
        steps = len(samples) // batch if settings.last_batch == "drop" else math.ceil(len(samples) / batch)
        if steps == 0:
            raise SettingError(f"last_batch='drop' leaves nothing: {len(samples)} records fill no batch of {batch}")
        start = WindowStart(step, taken[0].turn, taken[0].sample.mark)
        draws = deque(
            Draw(epoch, step + n, samples[n * batch : (n + 1) * batch], spares, Cursor(epoch, step + n + 1, start))
            for n in range(steps)
        )
        if following is None:
            draws[-1].after = Cursor(epoch + 1)
        else:
            draws[-1].after = Cursor(
                epoch, step + steps, WindowStart(step + steps, following.turn, following.sample.mark)
            )
        draws[0].damage = [text for read in taken for text in read.damage]
        return draws

    def _from_step(self, window: deque[Draw], step: int) -> deque[Draw]:
        """Drops the batches before `step`, which an earlier run has given."""
        damage = window[0].damage
        while window and window[0].step < step:
            window.popleft()
        if not window:
            raise self._other_data()
        window[0].damage = damage
        return window

    def _other_data(self) -> SettingError:
        return SettingError(
            f"cannot resume: {self._name} does not hold the records that the position names; give the same data as"
            " then, or start afresh"
        )


def _take(ahead: deque[_Read], reads: Iterator[_Read], count: int) -> list[_Read]:
    """Takes up to `count` samples, first of those that have been read ahead."""
    some = [ahead.popleft() for _ in range(min(count, len(ahead)))]
    return some + list(itertools.islice(reads, count - len(some)))


def _permutation(key: int, count: int) -> list[int]:
    return permute(key, np.zeros(count, np.int64), np.arange(count), np.full(count, count)).tolist()
