"""Overlap, order and backpressure, on trio's mock clock."""

import itertools

import pytest
import trio
from trio.testing import MockClock

import flowlayers as fl
from flowlayers.stream.stage import Stage, run_stages
from flowlayers.stream.statistics import StageTimer, diagnose
from tests.stream.sources import Numbers


def timer(name, workers=1):
    return StageTimer(name, workers, f"speed up {name}", trio.current_time)


def sleeper(name, seconds, workers=1):
    return Stage(lambda item, worker: trio.sleep(seconds(item) if callable(seconds) else seconds), timer(name, workers))


def simulate(main, threshold=0):
    return trio.run(main, clock=MockClock(autojump_threshold=threshold))


def test_stages_overlap_so_only_the_slowest_counts():
    async def main():
        stages = [sleeper("read", 1), sleeper("parse", 6, workers=3)]
        await run_stages(iter(range(100)), stages, lambda item: trio.sleep(3), timer("out"))
        return trio.current_time()

    assert simulate(main) == 1 + 6 + 100 * 3


def test_order_is_kept_when_workers_overtake_each_other():
    async def main():
        sender, receiver = trio.open_memory_channel(50)
        await run_stages(iter(range(50)), [sleeper("parse", lambda n: n * 7 % 5, 4)], sender.send, timer("out"))
        return [receiver.receive_nowait() for _ in range(50)], trio.current_time()

    items, seconds = simulate(main)
    assert items == list(range(50))
    assert seconds == 10 * 4  # each five items take as long as their slowest; one worker would take 100


def test_a_stalled_consumer_blocks_every_stage():
    async def main():
        items, stages = itertools.count(), [sleeper("read", 1), sleeper("parse", 1, workers=2)]
        with trio.move_on_after(1000):
            await run_stages(items, stages, lambda item: trio.sleep_forever(), timer("out"))
        return next(items), [stage.timer.times() for stage in stages]

    taken, times = simulate(main)
    assert taken <= 1 + (1 + 1) + (2 + 1)
    assert all(each.blocked > 990 and each.busy + each.starved + each.blocked == 1000 for each in times)


@pytest.mark.parametrize(("depth", "workers"), [(1, 1), (4, 2)])
def test_a_stalled_consumer_stops_the_reader(depth, workers):
    source = Numbers(10_000, batch_size=5)

    async def main():
        async with (source | fl.parsers.Array("n") | fl.Prefetch(depth)).open(None, workers=workers) as batches:
            await anext(batches)
            await trio.sleep(3600)
            return len(source.reads) / 5 - 1

    assert depth <= simulate(main, threshold=0.2) <= depth + workers + 4


def test_an_async_map_overlaps_its_calls_and_the_consumer():
    async def fetch(record):
        await trio.sleep(2)
        return record

    async def main():
        async with (Numbers(16, batch_size=4) | fl.parsers.Map(fetch, concurrency=4)).open() as batches:
            seen = []
            async for batch in batches:
                seen += batch["n"].tolist()
                await trio.sleep(1)
        return seen, trio.current_time(), batches.diagnosis()

    seen, seconds, diagnosis = simulate(main, threshold=0.1)
    assert (seen, seconds) == (list(range(16)), 4 * 2 + 1)
    assert diagnosis.startswith("Map limits this run") and "concurrency= above 4" in diagnosis


@pytest.mark.parametrize(
    ("read", "parse", "use", "slowest"), [(5, 2, 1, "read"), (1, 8, 1, "parse"), (1, 2, 5, "Compute")]
)
def test_the_diagnosis_names_the_slowest_stage(read, parse, use, slowest):
    async def main():
        stages, loop = [sleeper("read", read), sleeper("parse", parse, workers=2)], timer("Compute")

        async def consume(item):
            loop.wait("starved")
            loop.work(+1)
            await trio.sleep(use)
            loop.work(-1)

        await run_stages(iter(range(50)), stages, consume, timer("out"))
        return diagnose([*(stage.timer for stage in stages), loop])

    sentence = simulate(main)
    assert sentence.startswith(f"{slowest} limits this run") and f"speed up {slowest}" in sentence
