"""Consuming a stream, and every way in which that can end."""

import asyncio
import json
import signal
import threading
import time

import numpy as np
import pytest
import trio

import flowlayers as fl
from flowlayers import threads
from flowlayers.errors import SettingError
from flowlayers.stream.buffers import BufferPool
from tests.stream.sources import Numbers, digits


def running():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("flowlayers")]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert running() == []


def in_trio(stream, **options):
    async def main():
        async with stream.open(**options) as batches:
            return [batch async for batch in batches]

    return trio.run(main)


def in_plain_python(stream, **options):
    with stream.run(**options) as batches:
        return list(batches)


def slow(record):
    time.sleep(0.02)
    return record


def test_the_three_ways_give_the_same_batches():
    stream = digits(10, batch_size=4, shuffle=True) | fl.parsers.Image(4, crop="random") | fl.parsers.Label()
    ways = [*stream.epoch(0), *stream.epoch(1)], in_plain_python(stream, epochs=2), in_trio(stream, epochs=2)
    for way in ways:
        assert [(b.epoch, b.step, len(b.records)) for b in way] == [
            (e, s, (4, 4, 2)[s]) for e in (0, 1) for s in range(3)
        ]
        assert [b["image"].tobytes() for b in way] == [b["image"].tobytes() for b in ways[0]]
    assert (len(stream), stream.batch_size, ways[0][0]["label"].dtype) == (3, 4, np.int64)
    with pytest.raises(TypeError):
        iter(stream)


def test_it_runs_inside_another_event_loop():
    async def main():
        return len(list((Numbers(5) | fl.Prefetch()).epoch(0)))

    assert asyncio.run(main()) == 5


@pytest.mark.parametrize("consume", [in_plain_python, in_trio])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_arrives_as_itself(consume, is_async):
    async def divide(n):
        return 1 / (n - 7)

    stream = Numbers(99, batch_size=2) | fl.parsers.Map(divide if is_async else lambda n: 1 / (n - 7), field="n")
    with pytest.raises(ZeroDivisionError):
        consume(stream, epochs=None)


def test_the_batches_before_an_error_come_first():
    batches = (Numbers(99, batch_size=2) | fl.parsers.Map(lambda n: 1 / (n - 7), field="n")).run(workers=3)
    assert [next(batches).step for _ in range(3)] == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert batches.position["step"] == 3


def test_stop_iteration_in_a_stage_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list((Numbers(3) | fl.parsers.Map(lambda record: next(iter(())))).epoch(0))


def test_break_ends_the_threads_in_the_middle_of_a_batch():
    for _ in (Numbers(10_000, batch_size=5) | fl.parsers.Map(slow)).epoch(0):
        assert running()
        break
    assert running() == []


def test_ctrl_c_ends_the_threads_while_the_consumer_waits():
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        list((Numbers(10_000, batch_size=5000) | fl.parsers.Map(slow)).epoch(0))


def test_closing_does_not_wait_for_a_stuck_function():
    entered, release = threading.Event(), threading.Event()
    with (Numbers(1) | fl.parsers.Map(lambda record: (entered.set(), release.wait(), record)[2])).run():
        assert entered.wait(30)
    (stuck,) = (thread for thread in threading.enumerate() if thread.name.startswith("flowlayers"))
    release.set()
    stuck.join()


def test_trio_cancellation_and_errors_of_the_body_pass_through():
    stream = Numbers(10_000, batch_size=5000) | fl.parsers.Map(slow)

    async def main():
        with trio.move_on_after(0.1) as scope:
            async with stream.open() as batches:
                await anext(batches)
        assert scope.cancelled_caught
        async with stream.open():
            raise LookupError

    with pytest.raises(LookupError):
        trio.run(main)


def test_held_batches_stay_valid():
    source = digits(640, (3, 32, 32), batch_size=8)
    views = [batch["image"][1:, 0] for batch in (source | fl.parsers.Image()).epoch(0) if batch.step % 3 == 0]
    for step, view in zip(range(0, 80, 3), views, strict=True):
        assert np.array_equal(view[0], source[step * 8 + 1]["image"][0])


def test_a_buffer_is_reused_only_when_its_last_view_is_gone():
    buffers = BufferPool(spare=2)
    first = buffers.empty((256, 256), np.float32)
    address, view = first.ctypes.data, np.from_dlpack(first.T[3:])
    del first
    assert buffers.empty((256, 256), np.float32).ctypes.data != address
    del view
    assert buffers.empty((256, 256), np.float32).ctypes.data == address
    assert address % 64 == 0


def test_prefetch_uploads_each_batch_in_order():
    steps = []
    stream = Numbers(9, batch_size=2) | fl.Prefetch(upload=lambda b: steps.append(b.step) or {"n": -b["n"]})
    assert [batch["n"][0] for batch in stream.epoch(0)] == [0, -2, -4, -6, -8]
    assert steps == list(range(5))


def test_a_trace_has_a_span_for_each_stage_and_batch(tmp_path):
    with (Numbers(6, batch_size=2) | fl.parsers.Array("n")).run(trace=tmp_path / "trace.json") as batches:
        list(batches)
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    expected = [(name, step) for name in ("Array", "Compute", "Numbers") for step in range(3)]
    assert sorted((span["name"], span["args"]["step"]) for span in spans) == expected
    assert [times.name for times in batches.statistics()] == ["Numbers", "Array", "Prefetch", "Compute"]


def test_workers_are_shared_among_the_ranks_of_a_host(monkeypatch):
    monkeypatch.setattr(threads, "available_cpus", lambda: 12)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with (Numbers(3) | fl.parsers.Array("n")).run() as batches:
        assert batches.statistics()[1].workers == 3


def test_misplaced_layers_are_refused():
    with pytest.raises(SettingError, match="Prefetch ends a stream"):
        Numbers(3) | fl.Prefetch() | fl.parsers.Label()
    with pytest.raises(SettingError, match="wrap a function"):
        Numbers(3) | slow
