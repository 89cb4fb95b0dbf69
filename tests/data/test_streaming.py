"""Tars that are read from start to end, with index=False."""

import ast
import bz2
import gzip
import io
import itertools
import json
import lzma
import pickle
import tarfile
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.data.pieces import PieceReader
from flowlayers.data.relabelling import relabelled
from flowlayers.data.tar_headers import plain_headers
from flowlayers.data.tar_sequence import members
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.interfaces import reader_of
from tests.data.archives import numbered, overwritten, saved, tar_bytes
from tests.data.server import serving
from tests.stream.sources import digits, gather, plain

SIZES = [23, 1, 40, 0, 17, 30]
TOTAL = sum(SIZES)
PACKERS = {"tar": bytes, "tar.gz": gzip.compress, "tar.bz2": bz2.compress, "tar.xz": lzma.compress}
MIXED = {"shuffle": True, "block_size": 8, "block_window": 4}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Shards of unequal lengths, plain and compressed, whose labels count up."""
    folder, ends = tmp_path_factory.mktemp("shards"), np.cumsum([0, *SIZES])
    for number, suffix in enumerate(["tar", "tar.gz", "tar", "tar", "tar.bz2", "tar.xz"]):
        saved(folder / f"{number}.{suffix}", PACKERS[suffix](tar_bytes(numbered(range(*ends[number : number + 2])))))
    return folder


def streamed(path, **options):
    return fl.data.Tar(path, index=False, **options) | fl.parsers.Label()


def taken(stream, epochs=1, **options):
    """Each batch's epoch, step and labels, and the position after it as JSON would keep it."""
    with stream.run(epochs, **options) as batches:
        return [(b.epoch, b.step, b["label"].tolist(), json.loads(json.dumps(batches.position))) for b in batches]


def labels(found):
    return [label for batch in found for label in batch[2]]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_records_are_those_that_an_index_gives(tmp_path, format):
    members = {"__meta__/a.json": b"{}", ".hidden": b""}
    for key in ["a/1", "d" * 120 + "/" + "n" * 80, "é"]:
        members |= {f"{key}.jpg": key.encode() * 99, f"{key}.cls": b"3", f"{key}.seg.png": b"", f"{key}.json": b"[1]"}
    path = saved(tmp_path / "a.tar", tar_bytes(members, format, mtime=0.5) + tar_bytes(numbered([4]), format))
    assert plain(fl.data.Tar(path, index=False)) == plain(fl.data.Tar(path)) and len(fl.data.Tar(path)) == 4


@given(
    format=st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    piece=st.integers(100, 20_000),
    limit=st.sampled_from([600, 1 << 70]),
    edits=st.lists(st.tuples(st.integers(0, 24), st.integers(0, 350), st.sampled_from(b"\0 /0178x\x80")), max_size=3),
    repairs_checksums=st.booleans(),
    length=st.integers(0, 30_000),
)
def test_compiled_code_finds_the_members_that_python_does(format, piece, limit, edits, repairs_checksums, length):
    names = ["./a//1.cls", "n" * 100, "d" * 90 + "/" + "n" * 30, "é.txt", "empty", "z"]
    data = bytearray(tar_bytes(dict(zip(names, map(bytes, [1, 512, 9, 5000, 0, 601]), strict=True)), format))
    assert len(plain_headers(memoryview(bytes(data)), limit)) == 2
    for block, at, byte in edits:
        header = memoryview(data)[512 * block :][:512]
        header[at] = byte
        if repairs_checksums:
            header[148:156] = b"%06o\0 " % tarfile.calc_chksums(header)[0]
    data = bytes(data[:length])
    pieces = PieceReader(data[at : at + piece] for at in range(0, len(data), piece))
    assert pieces.peek(512) == data[:512]
    assert list(members(pieces, 0, limit)) == list(members(io.BytesIO(data), 0, limit))


@pytest.mark.parametrize("prefix", ["", "."])
def test_samples_do_not_keep_what_was_passed_over_in_memory(tmp_path, prefix):
    contents = {f"{prefix * bool(number % 20)}{number}.txt": b"x" * 5000 for number in range(2000)}
    path = saved(tmp_path / "a.tar", tar_bytes(contents))
    source = fl.data.Tar(path, index=False, key_filter=None if prefix else lambda key: int(key) % 20 == 0)
    scan = reader_of(source).sequential.scan
    assert [record["txt"] for record in source] == ["x" * 5000] * 100
    tracemalloc.start()
    try:
        samples = list(scan([0], None))
        assert len(samples) == 100 and tracemalloc.get_traced_memory()[0] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_unshuffled_shards_come_in_order_and_name_their_records(shards):
    batches = list(streamed(shards, batch_size=10).epoch(0))
    assert np.concatenate([batch["label"] for batch in batches]).tolist() == list(range(TOTAL))
    assert [batches[2].describe(row) for row in (2, 3)] == [
        f"{shards}/0.tar, key '022'",
        f"{shards}/1.tar.gz, key '023'",
    ]
    assert len(set(np.concatenate([batch.records for batch in batches]))) == TOTAL


def test_shards_and_records_are_shuffled_anew_each_epoch_and_within_the_buffer(shards):
    first, second = (gather(streamed(shards, batch_size=4, **MIXED), "label", epoch) for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(TOTAL)) and first.tolist() != second.tolist()
    assert first.tolist() != gather(streamed(shards, batch_size=4, seed=1, **MIXED), "label").tolist()
    starts = {np.searchsorted(np.cumsum(SIZES), next(streamed(shards, **MIXED).epoch(e))["label"][0]) for e in range(9)}
    assert len(starts) > 2
    moved = np.abs(
        gather(streamed(shards / "2.tar", batch_size=4, **MIXED | {"block_window": 2}), "label") - 24 - range(40)
    )
    assert 8 < moved.max() < 16


@settings(max_examples=15)
@given(
    batch_size=st.integers(3, 40),
    shuffle=st.booleans(),
    last_batch=st.sampled_from(["keep", "drop", "wrap"]),
    epoch_size=st.none() | st.integers(40, 150),
    ranks=st.integers(2, 3),
    data=st.data(),
)
def test_any_position_resumes_exactly_on_any_ranks_and_workers(shards, ranks, data, **order):
    stream = streamed(shards, **MIXED | order)
    whole = taken(stream, 2, workers=1)
    size, batch = order["epoch_size"] or TOTAL, order["batch_size"]
    size += {"keep": 0, "drop": -(size % batch), "wrap": -size % batch}[order["last_batch"]]
    first = labels(batch for batch in whole if batch[0] == 0)
    assert len(first) == size and (size > TOTAL or order["last_batch"] == "wrap" or len(set(first)) == size)
    stop = data.draw(st.integers(0, len(whole) - 1))
    parts = [
        taken(stream.with_settings(rank=r, world_size=ranks), 2, start=whole[stop][3], workers=2) for r in range(ranks)
    ]
    for expected, *slices in zip(whole[stop + 1 :], *parts, strict=True):
        assert labels(slices) == expected[2] and all(own[3] == expected[3] for own in slices)


def test_an_epoch_size_gives_a_length_and_reaches_every_shard(shards):
    stream = streamed(shards, batch_size=8, epoch_size=40)
    assert len(stream) == 5 and set(labels(taken(stream, 6))) == set(range(TOTAL))
    with pytest.raises(SettingError, match="leaves nothing"):
        taken(stream.with_settings(epoch_size=7, last_batch="drop"))
    with pytest.raises(SettingError, match="leaves nothing"):
        taken(stream.with_settings(epoch_size=None, batch_size=200, last_batch="drop"))


def test_what_needs_an_index_says_so(shards):
    source = fl.data.Tar(shards, index=False)
    uses = [
        len,
        lambda s: s[0],
        lambda s: s.key(0),
        lambda s: s.split(0.5),
        lambda s: s.labels(),
        lambda s: s.subset([0]),
    ]
    for use in [*uses, lambda s: len(s | fl.Prefetch()), lambda s: fl.data.Mix([s, s])]:
        with pytest.raises(SettingError, match="index=False, so it has no length"):
            use(source)
    for setting in ({"balanced": True}, {"random_skip": 3}):
        with pytest.raises(SettingError, match="cannot go with index=False"):
            gather(source.with_settings(**setting), "label")
    assert len(list(pickle.loads(pickle.dumps(source)))) == TOTAL


def test_a_position_of_other_data_or_settings_is_refused(tmp_path):
    path = saved(tmp_path / "a.tar", tar_bytes(numbered(range(60))))
    position = taken(streamed(path, batch_size=8, **MIXED))[4][3]
    with pytest.raises(SettingError, match="block_size=8"):
        taken(streamed(path, batch_size=8, shuffle=True), start=position)
    with pytest.raises(SettingError, match="with index=False"):
        taken(fl.data.Tar(path, batch_size=8, **MIXED) | fl.parsers.Label(), start=position)
    with pytest.raises(SettingError, match="damaged: its window"):
        taken(streamed(path, batch_size=8, **MIXED), start=position | {"window": [1]})
    for numbers in ([*range(10), *range(11, 60)], range(10)):
        saved(path, tar_bytes(numbered(numbers)))
        with pytest.raises(SettingError, match="does not hold the records that the position names"):
            taken(streamed(path, batch_size=8, **MIXED), start=position)


SAMPLE = 5 * 512


@pytest.mark.parametrize(
    ("damage", "lost", "text"),
    [
        (lambda data: data[: 30 * SAMPLE + 700], range(30, 40), "is truncated, so the sample '030'"),
        (lambda data: data[: 30 * SAMPLE + 3 * 512], range(30, 40), "truncated or damaged from byte"),
        (lambda data: overwritten(data, 30 * SAMPLE + 3 * 512, b"x"), [30, 31], "is damaged from byte 78336"),
        (lambda data: overwritten(data, 30 * SAMPLE, bytes(SAMPLE)), [29, 30, 31], "is damaged from byte 76800"),
        (lambda data: gzip.compress(data, 0)[: 30 * SAMPLE + 700], range(30, 40), "end-of-stream marker"),
    ],
)
def test_damage_is_one_named_bad_record_and_the_rest_is_read(tmp_path, damage, lost, text):
    saved(tmp_path / "0.tar", damage(tar_bytes(numbered(range(40)), tarfile.USTAR_FORMAT)))
    saved(tmp_path / "1.tar", tar_bytes(numbered(range(40, 70))))
    with pytest.raises(DataError, match=rf"0\.tar: .*{text}"):
        taken(streamed(tmp_path, batch_size=4))
    stream = streamed(tmp_path, batch_size=4, max_bad_records=1)
    whole = taken(stream)
    assert set(range(70)) - set(lost) - set(labels(whole)) <= {29} and not set(lost) & set(labels(whole))
    assert all(taken(stream, start=whole[step][3]) == whole[step + 1 :] for step in (3, 6, 9))


@pytest.mark.parametrize("batch_size", [1, 6])
def test_a_bad_record_is_replaced_or_left_out(tmp_path, batch_size):
    path = saved(tmp_path / "a.tar", tar_bytes(numbered(range(25)) | {"007.cls": b"\0", "024.txt": b"x" * 2000}))
    stream = streamed(path, batch_size=batch_size, max_bad_records=2, max_record_bytes=1000)
    good = set(range(24)) - {7}
    assert labels(taken(stream)) == sorted(good)
    with stream.with_settings(shuffle=True).run() as batches:
        found = [label for batch in batches for label in batch["label"].tolist()]
    assert len(found) == 25 and set(found) == good
    assert sorted(text.split(": ")[0][-4:-1] for text in batches.bad_records) == ["007", "024"]


def test_names_with_several_dots_are_not_merged_silently(tmp_path):
    path = saved(tmp_path / "a.tar", tar_bytes({f"cat.{number}.cls": b"%d" % number for number in range(20)}))
    with pytest.raises(DataError, match='key_ends="last_dot"'):
        taken(streamed(path))
    assert labels(taken(streamed(path, key_ends="last_dot", key_filter=lambda key: len(key) == 5))) == list(range(10))


def test_classes_and_colour_order_come_from_the_end_of_the_first_tar(tmp_path):
    source = digits(4)
    source.classes = [f"class number {number}" for number in range(3000)]
    fl.data.write_tar(tmp_path / "a.tar", source, color_order="bgr")
    found = fl.data.Tar(tmp_path / "a.tar", index=False)
    assert (plain(found), found.classes) == (plain(source), source.classes)
    packed = saved(tmp_path / "a.tgz", gzip.compress((tmp_path / "a.tar").read_bytes()))
    with pytest.raises(DataError, match="say which with color_order="):
        list(fl.data.Tar(packed, index=False))
    assert plain(fl.data.Tar(packed, index=False, color_order="bgr")) == plain(source)


def test_what_is_no_tar_or_holds_nothing_is_an_error(tmp_path):
    for data, text in [
        (b"<html>" * 99, "not a tar"),
        (gzip.compress(b"x" * 999), "not a tar"),
        (bytes(1024), "no records"),
    ]:
        with pytest.raises(DataError, match=text):
            taken(streamed(saved(tmp_path / "a.tar", data), max_bad_records=9, epoch_size=5))


@pytest.mark.parametrize("ranges", [True, False])
def test_urls_give_the_same_batches_despite_faults_and_keep_nothing(shards, cache, ranges):
    local = taken(streamed(shards, batch_size=8, **MIXED))
    with serving(shards, ranges) as server:
        stream = streamed([f"{server.url}/{path.name}" for path in sorted(shards.iterdir())], batch_size=8, **MIXED)
        for start in (None, 3, 8):
            server.faults += ["cut", "busy", "cut"]
            assert taken(stream, start=start and local[start - 1][3]) == local[start:]
    assert not list(cache.iterdir())


def test_a_remote_shard_is_opened_once_and_must_then_stay_the_same(tmp_path):
    for number in range(3):
        saved(tmp_path / f"{number}.tar", tar_bytes(numbered(range(10 * number, 10 * number + 10))))
    with serving(tmp_path) as server:
        stream = streamed(f"{server.url}/{{0..2}}.tar", batch_size=8)
        first = gather(stream, "label")
        server.requests = 0
        assert gather(stream, "label").tolist() == first.tolist() and server.requests == 3
        assert gather(pickle.loads(pickle.dumps(stream.source)), "label").tolist() == first.tolist()
        saved(tmp_path / "2.tar", tar_bytes(numbered(range(10))))
        with pytest.raises(DataError, match=r"2\.tar has changed or been replaced"):
            gather(stream, "label")


def test_a_missing_shard_is_an_error_after_the_batches_before_it(shards):
    with serving(shards) as server:
        found, stream = [], streamed(f"{server.url}/{{0,2,9}}.tar", batch_size=8, max_bad_records=9)
        with pytest.raises(DataError, match=r"9\.tar does not exist"):
            found.extend(stream.epoch(0))
    assert len(found) == 6


@pytest.mark.parametrize("ranges", [True, False])
def test_the_first_batch_and_a_resumed_one_need_little_data(tmp_path, ranges):
    for number in range(40):
        saved(tmp_path / f"{number}.tar", tar_bytes(numbered(range(50 * number, 50 * number + 50), 4000)))
    total = sum(path.stat().st_size for path in tmp_path.iterdir())
    order = {"batch_size": 8, "shuffle": True, "block_window": 1, "block_size": 32}
    with serving(tmp_path, ranges) as server:
        so_far = fl.parsers.Map(lambda record: record | {"sent": sum(size for _, size in server.sent)})
        position = taken(streamed(tmp_path / "{0..39}.tar", **order) | so_far)[200][3] if ranges else None
        for start in (None, position):
            server.sent.clear()
            with (streamed(f"{server.url}/{{0..39}}.tar", **order) | so_far).run(start=start) as batches:
                assert next(batches)["sent"].max() < 0.1 * total


def test_leaving_a_run_ends_its_requests(shards):
    with serving(shards) as server:
        stream = streamed(f"{server.url}/{{0,2}}.tar")
        server.faults += ["silent"]
        with stream.run():
            assert server.stalling.wait(60)
            threads = [thread for thread in threading.enumerate() if thread.name.startswith("flowlayers")]
        for thread in threads:
            thread.join(15)
        assert not any(thread.is_alive() for thread in threads)


def test_a_stalled_loop_stops_the_reading(shards):
    seen = []
    stream = streamed(shards, key_filter=lambda key: seen.append(key) is None, **MIXED)
    with stream.run(None, workers=1) as batches:
        for count, _ in enumerate(itertools.islice(batches, 300)):
            assert len(seen) < count + 100


def test_a_job_resumes_on_a_stream_of_a_given_epoch_size(tmp_path):
    fl.data.write_tar(tmp_path / "t", digits(40), shard_size=10)
    stream = streamed(tmp_path / "t", batch_size=8) | fl.parsers.Image(6, scale=1 / 255)

    def run(steps, out, resume=False):
        scores = fl.layers.InnerProduct(4)(fl.Input("image", (3, 6, 6)))
        net = fl.Net(fl.layers.SoftmaxLoss()(scores, fl.Input("label")))
        train = stream.with_settings(shuffle=True, epoch_size=32)
        job = fl.Job(net, train=train, test=stream, optimizer=fl.optim.SGD(0.1), steps=steps)
        return job.run(out=tmp_path / out, resume=resume).parameters

    whole, _, resumed = run(7, "whole"), run(3, "parts"), run(7, "parts", resume=True)
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)


@pytest.mark.parametrize(
    "array",
    [np.float32(2), np.arange(3), np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros((0, 2), bool), np.array(["é"])],
)
def test_an_array_is_no_bad_record_because_another_thread_is_parsing_python(tmp_path, monkeypatch, array):
    """Python 3.11's `ast` raises this now and then when two readers are in it at once."""
    fl.data.write_tar(tmp_path / "a.tar", [{"x": array}])
    failures, literal_eval = [SystemError("AST constructor recursion depth mismatch")] * 2, ast.literal_eval

    def flaky(text):
        if failures:
            raise failures.pop()
        return literal_eval(text)

    monkeypatch.setattr(ast, "literal_eval", flaky)
    (record,) = fl.data.Tar(tmp_path / "a.tar", index=False)
    np.testing.assert_array_equal(record["x"], array, strict=True)


def test_a_streamed_test_set_takes_the_labels_of_the_training_classes(shards):
    source = relabelled(fl.data.Tar(shards / "0.tar", index=False, classes=["owl", "ant"]), ["ant", "owl"])
    found = taken((source | fl.parsers.Label()).with_settings(batch_size=4).for_evaluation())
    assert labels(found) == [1, 0, *range(2, SIZES[0])]


def test_compressed_shards_that_number_their_classes_differently_are_refused(tmp_path):
    for number, classes in enumerate(["abcd", "abcd", "dcba"]):
        source = digits(3)
        source.classes = list(classes)
        fl.data.write_tar(path := tmp_path / f"{number}.tar", source)
        saved(tmp_path / f"{number}.tar.gz", gzip.compress(path.read_bytes()))
    assert len(list(fl.data.Tar(tmp_path / "[01].tar.gz", index=False))) == 6
    assert len(list(fl.data.Tar(tmp_path / "*.gz", index=False, classes=list("abcd")))) == 9
    with pytest.raises(DataError, match=r"2\.tar\.gz was packed with other classes"):
        list(fl.data.Tar(tmp_path / "*.gz", index=False))


def test_a_streamed_source_can_be_written(shards, tmp_path):
    source = fl.data.Tar(shards, index=False, classes=["owl", "ant"])
    fl.data.write_tar(tmp_path / "t", source, shard_size=50)
    assert plain(copy := fl.data.Tar(tmp_path / "t")) == plain(source) and copy.classes == ["owl", "ant"]
