"""Shards and tars behind URLs, on a server that each test starts on this machine."""

import os
import pickle
import subprocess
import sys
import threading

import aiohttp
import fsspec
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.data import servers
from flowlayers.errors import DataError
from tests.data.archives import numbered, saved, tar_bytes
from tests.data.server import serving
from tests.stream.forking import in_a_fork
from tests.stream.sources import digits, gather, plain


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("read", "path"), [(fl.data.Tar, "t/{000000..000002}.tar"), (fl.data.Shard, "s")])
def test_urls_give_the_same_batches_despite_faults(tmp_path, ranges, read, path):
    fl.data.write_tar(tmp_path / "t", digits(30), shard_size=10)
    fl.data.write_shard(tmp_path / "s", digits(30))
    local = read(tmp_path / path, batch_size=8, shuffle=True)
    with serving(tmp_path, ranges) as server:
        server.faults += ["busy"]
        remote = read(f"{server.url}/{path}", batch_size=8, shuffle=True)
        server.faults += ["busy", "cut", "busy"]
        assert np.array_equal(gather(remote, "image"), gather(local, "image"))
        assert remote.fingerprint() == local.fingerprint()


def test_a_block_shuffle_asks_a_server_for_whole_blocks(tmp_path):
    fl.data.write_shard(tmp_path, digits(200))
    with serving(tmp_path) as server:
        source = fl.data.Shard(f"{server.url}/shard.dat", shuffle="block", block_size=50, block_window=2, readers=1)
        server.requests = 0
        assert np.array_equal(np.sort(gather(source, "label")), np.sort(digits(200).labels()))
        assert server.requests == 1 + 4  # The first batch does not wait for its blocks.


def test_a_failing_server_is_an_error_and_not_a_bad_record(tmp_path):
    fl.data.write_tar(tmp_path / "a.tar", digits(3))
    with serving(tmp_path) as server:
        with pytest.raises(DataError, match=r"b\.tar does not exist"):
            fl.data.Tar(f"{server.url}/b.tar")
        source = fl.data.Tar(f"{server.url}/a.tar", retries=1, max_bad_records=9)
        server.faults += ["busy"] * 99
        with pytest.raises(DataError, match=r"a\.tar after 2 tries: status 503"):
            gather(source, "label")


@pytest.mark.parametrize("ranges", [True, False])
def test_a_shard_behind_a_url_keeps_its_classes_and_colour_order(tmp_path, ranges):
    source = digits(4)
    source.classes = list("abcd")
    fl.data.write_shard(tmp_path / "s", source, color_order="bgr")
    with serving(tmp_path, ranges) as server:
        remote = fl.data.Shard(f"{server.url}/s")
        assert (plain(remote), remote.classes) == (plain(source), source.classes)
        (tmp_path / "s" / "flowlayers.json").unlink()
        assert fl.data.Shard(f"{server.url}/s").classes is None


def test_downloads_that_differ_only_in_their_query_are_kept_apart(tmp_path):
    with serving(tmp_path, ranges=False) as server:
        for label in (1, 2):
            fl.data.write_tar(tmp_path / "a.tar", [{"label": label}], overwrite=True)
            os.utime(tmp_path / "a.tar", (0, 0))
            assert fl.data.Tar(f"{server.url}/a.tar?part={label}")[0] == {"label": label}


def labelled(label, count=40):
    return tar_bytes({f"{number:03d}.cls": b"%d" % label for number in range(count)})


def replace(path, data):
    modified = path.stat().st_mtime + 60
    os.utime(saved(path, data), (modified, modified))


@pytest.mark.parametrize("count", [40, 20, 60])
@pytest.mark.parametrize("shuffle", [False, "block"])
@pytest.mark.parametrize("versions", ["ETag", "Last-Modified", "only for HEAD", None])
def test_a_replaced_file_is_an_error(tmp_path, versions, shuffle, count):
    path = saved(tmp_path / "a.tar", labelled(1))
    with serving(tmp_path, versions=versions) as server:
        source = fl.data.Tar(f"{server.url}/a.tar", shuffle=shuffle, block_size=8, max_bad_records=99)
        assert source[0] == {"label": 1}
        replace(path, labelled(2, count))
        with pytest.raises(DataError, match=r"a\.tar has changed or been replaced"):
            source[39]
        with pytest.raises(DataError, match="has changed"):
            gather(source, "label")
        assert fl.data.Tar(f"{server.url}/a.tar").labels().tolist() == [2] * count


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_a_replaced_file_is_an_error_on_other_file_systems(tmp_path, protocol):
    system, path = fsspec.filesystem(protocol), str(saved(tmp_path / "a.tar", b""))
    system.pipe_file(path, labelled(1))
    os.utime(path, (0, 0))
    source = fl.data.Tar(f"{protocol}://{path}")
    assert pickle.loads(pickle.dumps(source))[39] == {"label": 1}
    system.pipe_file(path, labelled(2))
    with pytest.raises(DataError, match="has changed"):
        source[39]
    system.rm(path)


@pytest.mark.parametrize("ranges", [True, False])
def test_the_cache_does_not_outlive_a_file_that_has_no_version(tmp_path, ranges):
    with serving(tmp_path, ranges, versions=None) as server:
        for last in (range(8, 12), range(20, 24)):
            saved(tmp_path / "a.tar", tar_bytes(numbered([*range(8), *last])))
            source = fl.data.Tar(f"{server.url}/a.tar")
            assert (source.key(11), source[11]["label"]) == (f"{last[-1]:03d}", last[-1])


def test_files_that_start_alike_do_not_share_cached_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("flowlayers.data.indexed._MANY_RECORDS", 1)
    with serving(tmp_path, versions="Last-Modified") as server:
        for last in (8, 9):
            members = {f"{n}.cls": b"%d" % label for n, label in enumerate([*range(8), last])}
            os.utime(saved(tmp_path / f"{last}.tar", tar_bytes(members)), (0, 0))
            assert fl.data.Tar(f"{server.url}/{last}.tar").labels()[-1] == last


@pytest.mark.parametrize("fault", ["shifted", "whole", "unnamed", "short", "long", "compressed"])
def test_another_range_than_was_asked_for_is_never_used(tmp_path, fault):
    saved(tmp_path / "a.tar", tar_bytes(numbered(range(9))))
    with serving(tmp_path) as server:
        source = fl.data.Tar(f"{server.url}/a.tar", retries=1)
        server.faults += [fault]
        assert source[4]["label"] == 4
        server.faults += [fault] * 2
        with pytest.raises(DataError, match=r"after 2 tries.*asked for the range of bytes 10752-12288, but the server"):
            source[4]


@pytest.fixture
def s3fs():
    """fsspec remembers the package, and another test needs it to be missing."""
    yield pytest.importorskip("s3fs")
    sys.modules["fsspec.registry"]._registry.pop("s3", None)


def test_s3_replies_are_checked_too(tmp_path, s3fs):
    (tmp_path / "bucket").mkdir()
    path = saved(tmp_path / "bucket/a.tar", tar_bytes(numbered(range(9))))
    with serving(tmp_path) as server:
        options = {"anon": True, "endpoint_url": server.url, "client_kwargs": {"region_name": "us-east-1"}}
        source = fl.data.Tar("s3://bucket/a.tar", retries=1, storage_options=options)
        server.seen.clear()
        assert (source[4]["label"], len(server.seen)) == (4, 1)
        assert pickle.loads(pickle.dumps(source))[5]["label"] == in_a_fork(lambda: source[5]["label"]) == 5
        server.faults += ["shifted"] * 2
        with pytest.raises(DataError, match="asked for the range"):
            source[4]
        for numbers in (range(1, 10), range(1)):
            saved(path, tar_bytes(numbered(numbers)))
            with pytest.raises(DataError, match="has changed"):
                source[8]


def test_a_read_costs_one_request_where_replies_name_the_version(tmp_path):
    saved(tmp_path / "a.tar", labelled(1))
    with serving(tmp_path) as server:
        source = fl.data.Tar(f"{server.url}/a.tar", batch_size=10, storage_options={"headers": {"Key": "secret"}})
        server.seen.clear()
        gather(source, "label")
        assert [(method, headers["Key"]) for method, headers in server.seen] == [("GET", "secret")] * 4


def test_a_url_that_allows_only_get_and_one_that_redirects(tmp_path):
    saved(tmp_path / "a.tar", labelled(1))
    with serving(tmp_path) as server:
        for url in ("a.tar?signature=a*b", "moved/a.tar"):
            assert fl.data.Tar(f"{server.url}/{url}")[39] == {"label": 1}


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", ["silent", "stall"])
def test_a_stalled_request_is_tried_again(tmp_path, monkeypatch, ranges, fault):
    assert servers.STALL_SECONDS < 60
    monkeypatch.setattr(servers, "STALL_SECONDS", 0.3)
    saved(tmp_path / "a.tar", labelled(1))
    with serving(tmp_path, ranges) as server:
        server.faults += [fault] * 2
        assert fl.data.Tar(f"{server.url}/a.tar")[39] == {"label": 1}
        server.faults += [fault] * 2
        with pytest.raises(DataError, match="after 1 tries: the server stalled"):
            fl.data.Tar(f"{server.url}/a.tar?again", retries=0)


def test_a_download_that_makes_progress_has_no_time_limit(tmp_path, monkeypatch):
    limits, request = [], aiohttp.ClientSession.request

    def noting(session, *arguments, **options):
        limits.append(options.get("timeout", session.timeout))
        return request(session, *arguments, **options)

    monkeypatch.setattr(aiohttp.ClientSession, "request", noting)
    saved(tmp_path / "a.tar", labelled(1))
    with serving(tmp_path, ranges=False) as server:
        assert len(fl.data.Tar(f"{server.url}/a.tar")) == 40
        assert {(limit.total, limit.sock_read) for limit in limits} == {(None, servers.STALL_SECONDS)}
        own = aiohttp.ClientTimeout(total=77)
        for options in ({"timeout": own}, {"client_kwargs": {"timeout": own}}):
            fl.data.Tar(f"{server.url}/a.tar", storage_options=options)
            assert limits[-1] == own


def test_closing_a_run_ends_a_stalled_request(tmp_path):
    saved(tmp_path / "a.tar", labelled(1))
    with serving(tmp_path) as server:
        source = fl.data.Tar(f"{server.url}/a.tar", readers=1)
        server.faults += ["silent"]
        with (source | fl.Prefetch()).run():
            assert server.stalling.wait(60)
            (reader,) = [thread for thread in threading.enumerate() if thread.name.startswith("flowlayers Tar")]
        reader.join(servers.STALL_SECONDS / 2)
        assert not reader.is_alive()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("shuffle", [False, "block"])
def test_a_source_that_has_been_read_survives_fork_and_pickle(tmp_path, ranges, shuffle):
    fl.data.write_tar(tmp_path / "a.tar", digits(40, (3, 48, 48)))
    with serving(tmp_path, ranges) as server:
        source = fl.data.Tar(f"{server.url}/a.tar", batch_size=20, shuffle=shuffle, block_size=10, retries=0)
        expected = gather(source, "image")
        assert np.array_equal(in_a_fork(lambda: gather(source, "image")), expected)
        assert len(pickled := pickle.dumps(source)) < 20_000
        assert np.array_equal(gather(pickle.loads(pickled), "image"), expected)
        assert np.array_equal(gather(source, "image"), expected)


def test_a_child_that_exits_leaves_its_parents_connections_alone(tmp_path):
    program = """
import os, sys, flowlayers as fl
source = fl.data.Tar(sys.argv[1], retries=0)
if os.fork() == 0:
    sys.exit(source[0]["label"] != 1)
assert os.wait()[1] == 0 and source[39] == {"label": 1}
"""
    saved(tmp_path / "a.tar", labelled(1))
    with serving(tmp_path) as server:
        done = subprocess.run([sys.executable, "-c", program, f"{server.url}/a.tar"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
