"""Runs items through concurrent stages that are joined by bounded channels, and keeps them in order."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import trio

from flowlayers.stream.statistics import StageTimer

T = TypeVar("T")


@dataclass(frozen=True)
class Stage(Generic[T]):
    """One stage. `work(item, worker)` changes an item in place, and runs on up to `timer.workers` items at once."""

    work: Callable[[T, int], Awaitable[None]]
    timer: StageTimer


async def run_stages(
    items: Iterator[T] | Callable[[], Awaitable[T]],
    stages: Sequence[Stage[T]],
    deliver: Callable[[T], Awaitable[None]],
    delivery_timer: StageTimer,
) -> None:
    """Runs `items` through `stages`, and delivers them in their original order.

    `items` may also be an async function that returns the next item, and raises `trio.EndOfChannel` after the last.

    An item enters a stage's output channel when its work *starts*, with an event that tells when it is done. That keeps
    the order while workers overtake each other, and makes the channel's size a bound on work in progress too: while
    `deliver` waits, no stage holds more than its number of workers plus two items.
    """

    async def first() -> T:
        if callable(items):
            return await items()
        for item in items:
            return item
        raise trio.EndOfChannel

    take: Callable[[], Awaitable[T]] = first
    async with trio.open_nursery() as nursery:
        for stage in stages:
            channel: _Channel[T] = _Channel(stage.timer.workers)
            nursery.start_soon(_dispatch, stage, take, channel, name=stage.timer.name)
            take = channel.take
        try:
            while True:
                delivery_timer.wait("starved")
                item = await take()
                delivery_timer.wait("blocked")
                await deliver(item)
                del item
        except trio.EndOfChannel:
            pass
        finally:
            delivery_timer.wait(None)


class _Channel(Generic[T]):
    def __init__(self, size: int) -> None:
        self.sender, self._receiver = trio.open_memory_channel[tuple[T, trio.Event]](size)

    async def take(self) -> T:
        item, done = await self._receiver.receive()
        if not done.is_set():
            await done.wait()
        return item


async def _dispatch(stage: Stage[T], take: Callable[[], Awaitable[T]], output: _Channel[T]) -> None:
    timer = stage.timer
    release, idle = trio.open_memory_channel[int](timer.workers)
    for worker in range(timer.workers):
        release.send_nowait(worker)

    async def work(item: T, worker: int, done: trio.Event) -> None:
        timer.work(+1)
        try:
            await stage.work(item, worker)
        finally:
            timer.work(-1)
        done.set()
        release.send_nowait(worker)

    async with trio.open_nursery() as nursery, output.sender:
        try:
            while True:
                worker = await idle.receive()
                timer.wait("starved")
                item, done = await take(), trio.Event()
                timer.wait("blocked")
                await output.sender.send((item, done))
                nursery.start_soon(work, item, worker, done)
                del item
        except trio.EndOfChannel:
            pass
        finally:
            timer.wait(None)
