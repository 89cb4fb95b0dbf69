"""Requests in flight, the read-ahead, the local cache, and a real S3 server on this machine."""

import gzip
import itertools
import pickle
import subprocess
import sys
import threading

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.data.range_cache import PIECE
from flowlayers.data.remote_spans import Fetched, _Range
from flowlayers.errors import DataError
from flowlayers.stream.order import Order
from flowlayers.stream.read_ahead import WindowReadAhead
from flowlayers.stream.settings import Settings
from flowlayers.tools.pack import pack
from tests.data.archives import numbered, overwritten, saved, tar_bytes
from tests.data.server import serving
from tests.stream.sources import digits, gather


def large(folder, count=64, first=0):
    """An indexed tar of records that lie too far apart to share a request."""
    folder.mkdir(exist_ok=True)
    saved(folder / "a.tar", tar_bytes(numbered(range(first, first + count), 30_000)))
    CliRunner().invoke(main, ["index", str(folder / "a.tar"), "--overwrite"], catch_exceptions=False)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("ranges/*/*"))


def sent(server):
    total = sum(size for _, size in server.sent)
    server.sent.clear()
    return total


@pytest.mark.parametrize(
    ("order", "before"),
    [({"batch_size": 1}, 1), ({"batch_size": 16, "shuffle": True}, 0), ({"shuffle": "block", "block_size": 4}, 1)],
)
def test_many_requests_are_in_flight(tmp_path, order, before):
    large(tmp_path)
    with serving(tmp_path) as server:
        source = fl.data.Tar(f"{server.url}/a.tar", retries=0, **order)
        source[0]
        together, arrivals = threading.Barrier(8, timeout=20), iter(range(10**6))
        server.before_reply = lambda method, name: before <= next(arrivals) < before + 8 and together.wait()
        assert sorted(gather(source, "label")) == list(range(64)) and not together.broken


@pytest.mark.parametrize(
    "wrap", [lambda s: s, lambda s: s.subset(range(64)), lambda s: fl.data.Zip(s, {"t": (s, "txt")})]
)
def test_a_block_shuffle_fetches_blocks_and_at_most_two_windows_ahead(tmp_path, wrap):
    large(tmp_path)
    order = {"batch_size": 2, "shuffle": "block", "block_size": 8, "block_window": 2, "readers": 1}
    expected = gather(fl.data.Tar(tmp_path / "a.tar", **order), "label")
    with serving(tmp_path) as server:
        source = wrap(fl.data.Tar(f"{server.url}/a.tar", **order))
        copies = 2 if isinstance(source, fl.data.Zip) else 1
        server.sent.clear()
        for step, batch in enumerate((source | fl.Prefetch(1)).epoch(0, workers=1)):
            assert batch["label"].tolist() == expected[2 * step : 2 * step + 2].tolist()
            assert step > 1 or sum(size for _, size in server.sent) < copies * 60 * 31_744
        assert len(server.sent) <= copies * 16


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_unshuffled_run_asks_for_several_batches_at_once_and_only_for_its_own(tmp_path, ranks):
    large(tmp_path, 200)
    order = {"batch_size": 2, "readers": 2, "world_size": ranks}
    with serving(tmp_path) as server:
        source = fl.data.Tar(f"{server.url}/a.tar", **order)
        source[0]
        server.sent.clear()
        for step, batch in enumerate((source | fl.Prefetch(1)).epoch(0, workers=1)):
            assert batch["label"].tolist() == [2 * step, 2 * step + 1][: 2 // ranks]
            assert sum(size for _, size in server.sent) < (step + 32) * 2 * 31_744 / ranks
        assert ranks > 1 or len(server.sent) <= 16
        assert sent(server) < 200 * 31_744 / ranks


def test_a_window_of_many_blocks_is_requested_at_once_and_before_the_next(tmp_path):
    large(tmp_path, 97)
    with serving(tmp_path) as server:
        source = fl.data.Tar(f"{server.url}/a.tar", retries=0, shuffle="block", block_size=1, block_window=48)
        source[0]
        server.requests, in_flight = 0, []
        together = threading.Barrier(47, lambda: in_flight.append(server.requests - 1), timeout=20)
        arrivals = iter(range(10**6))
        server.before_reply = lambda method, name: 1 <= next(arrivals) <= 47 and together.wait()
        assert sorted(gather(source, "label")) == list(range(97)) and in_flight == [47]


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 12), st.integers(1, 8)), max_size=6))
def test_a_span_is_found_in_any_fetched_range_that_holds_it(ranges):
    files = [bytes(range(20)), bytes(range(20, 40))]
    fetched = Fetched((_Range(file, at, at + size), memoryview(files[file])[at:][:size]) for file, at, size in ranges)
    for file, offset, length in itertools.product(range(2), range(20), range(1, 5)):
        is_held = any(own == file and at <= offset <= at + size - length for own, at, size in ranges)
        assert fetched.get(file, offset, length) == (files[file][offset:][:length] if is_held else None)


@given(
    steps=st.none() | st.integers(2, 4),
    count=st.integers(9, 90),
    first=st.integers(0, 20),
    settings=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 9),
            "block_size": st.integers(1, 6),
            "block_window": st.integers(1, 4),
            "last_batch": st.sampled_from(["keep", "drop", "wrap"]),
            "epoch_size": st.none() | st.integers(9, 120),
            "random_skip": st.integers(0, 9),
            "world_size": st.integers(1, 3),
        }
    ),
)
def test_the_read_ahead_holds_each_batch_and_little_else(steps, count, first, settings):
    order, held = Order(count, Settings(shuffle=False if steps else "block", **settings)), {}
    window = steps * settings["batch_size"] if steps else settings["block_size"] * settings["block_window"]

    def preload(records):
        held[token := object()] = records.tolist()
        return lambda: held.pop(token)

    ahead = WindowReadAhead(preload, order, first, first + 40, steps)
    for number in range(first, first + 40):
        ahead.advance(number)
        epoch, step = divmod(number, order.steps)
        loaded = [record for records in held.values() for record in records]
        assert set(order.records(epoch, order.places(step)).tolist()) <= set(loaded)
        assert len(loaded) <= 3 * (window + settings["batch_size"])
        ahead.release_before(number + 1)
    ahead.close()
    assert not held


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": "block", "block_size": 8}, {"index": False}])
def test_the_cache_spares_later_epochs_and_runs_within_its_limit(tmp_path, cache, options):
    large(tmp_path)
    size = (tmp_path / "a.tar").stat().st_size
    with serving(tmp_path) as server:
        for limit, most in ((4 * PIECE + 99, 0.6), (2 * size, 0.02)):
            for _ in range(2):
                sent(server)
                source = fl.data.Tar(f"{server.url}/a.tar", batch_size=8, cache_bytes=limit, **options)
                texts = gather(pickle.loads(pickle.dumps(source)), "txt")
                assert sorted(texts) == sorted(str(number).ljust(30_000, "x") for number in range(64))
            assert 0.4 * size < size_of(cache) <= limit and sent(server) < most * size


def test_the_cache_never_gives_damaged_or_outdated_bytes_and_makes_room_for_new_data(tmp_path, cache):
    large(tmp_path / "old")
    large(tmp_path / "new", first=100)
    with serving(tmp_path) as server:

        def labels(name):
            return gather(
                fl.data.Tar(f"{server.url}/{name}/a.tar", batch_size=8, cache_bytes=9 * PIECE), "label"
            ).tolist()

        assert labels("old") == list(range(64))
        for path in cache.glob("ranges/*/*"):
            saved(path, overwritten(path.read_bytes(), 9000, b"rot"))
        assert labels("old") == list(range(64))
        large(tmp_path / "old", first=1)
        assert labels("old") == list(range(1, 65))
        assert labels("new") == list(range(100, 164)) and size_of(cache) <= 9 * PIECE
        sent(server)
        assert labels("new") == list(range(100, 164)) and sent(server) < PIECE


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, cache, caplog):
    large(tmp_path)
    saved(cache / "ranges", b"a file where the folder should be")
    with serving(tmp_path) as server:
        assert len(gather(fl.data.Tar(f"{server.url}/a.tar", batch_size=8, cache_bytes=1 << 30), "label")) == 64
    assert caplog.text.count("cannot write to the cache") == 1


@pytest.fixture
def s3(monkeypatch):
    """moto's S3 server, in a process of its own, with an empty bucket. fsspec is set up to use it."""
    pytest.importorskip("s3fs")
    pytest.importorskip("flask_cors")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    program = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        options = {"endpoint_url": f"http://127.0.0.1:{int(process.stdout.readline())}", "key": "a", "secret": "b"}
        monkeypatch.setitem(fsspec.config.conf, "s3", options | {"client_kwargs": {"region_name": "eu-west-1"}})
        system = fsspec.filesystem("s3")
        system.mkdir("bucket")
        yield system
    sys.modules["fsspec.registry"]._registry.pop("s3", None)  # Another test needs the package to be missing.


def test_a_real_s3_server(tmp_path, cache, s3):
    pack(digits(40), tmp_path / "t", shard_size=10)
    for path in (tmp_path / "t").glob("*.tar"):
        s3.pipe_file(f"bucket/t/{path.name}", path.read_bytes())
        s3.pipe_file(f"bucket/z/{path.name}.gz", gzip.compress(path.read_bytes()))
    assert CliRunner().invoke(main, ["index", "s3://bucket/t/*.tar"]).output == "Indexed 40 records.\n"
    assert s3.cat_file("bucket/t/flowlayers.index") == (tmp_path / "t" / "flowlayers.index").read_bytes()

    for url, options in [
        ("t/*", {"shuffle": True}),
        ("t/{000000..000003}.tar", {"shuffle": "block", "block_size": 5, "block_window": 2, "cache_bytes": 1 << 20}),
        ("z/*.tar.gz", {"shuffle": True, "index": False}),
    ]:
        remote, local = (fl.data.Tar(path, batch_size=8, **options) for path in (f"s3://bucket/{url}", tmp_path / "t"))
        assert np.array_equal(gather(remote, "image"), gather(local, "image"))
    assert size_of(cache) > 0 and not (cache / "indexes").exists()

    source, data = fl.data.Tar("s3://bucket/t/*.tar"), (tmp_path / "t" / "000000.tar").read_bytes()
    s3.pipe_file("bucket/t/000000.tar", overwritten(data, 700, b"rot"))
    with pytest.raises(DataError, match="has changed or been replaced"):
        source[0]
    with pytest.raises(DataError, match=r"000000\.tar, key '00000000': does not match its checksum"):
        fl.data.Tar("s3://bucket/t/*.tar")[0]
    with pytest.raises(DataError, match=r"9\.tar does not exist"):
        fl.data.Tar("s3://bucket/t/9.tar", index=False)
