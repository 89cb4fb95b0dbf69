import json
import os
import pickle
import shutil

import cv2
import lmdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.data.values import decode_value, encode_datum, encode_record, unpack_raw
from flowlayers.errors import DataError, SettingError
from flowlayers.wire.binary import read_mean
from tests.stream.sources import digits, encoded, gather, plain, scene

ENGINES = [{}, *([{"lib_version": 1}] if int(lmdb.__version__.split(".")[0]) >= 3 else [])]


def database(path, items, **options):
    with (
        lmdb.open(str(path), map_size=1 << 28, sync=False, **options) as environment,
        environment.begin(write=True) as t,
    ):
        for key, value in items.items():
            t.put(key, value)
    return path


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("count", [1, 40, 6000])
def test_it_reads_what_lmdb_itself_reads(tmp_path, engine, count):
    random = np.random.default_rng(count)
    sizes = random.choice([1, 7, 900, 2100, 9000], count, p=[0.4, 0.4, 0.1, 0.05, 0.05])
    items = {random.bytes(random.integers(1, 300)): random.bytes(size) for size in sizes}
    with lmdb.open(str(database(tmp_path, items, **engine)), sync=False) as environment:
        with environment.begin(write=True) as transaction:
            for key in list(items)[1::3]:
                transaction.delete(key)
        source = fl.data.Lmdb(tmp_path, decoder=lambda value: {"value": value}, batch_size=500)
        with environment.begin() as transaction:
            keys, values = zip(*transaction.cursor(), strict=True)
    assert gather(source, "value").tolist() == list(values)
    assert source.key(len(keys) - 1) == keys[-1].decode(errors="backslashreplace")


def test_every_kind_of_value(tmp_path):
    raw, floats, file = digits()[0]["image"], np.float32([[[0.5, -2]]]), encoded(scene())
    records = [{"image": image, "label": label} for image, label in ((raw, 300), (floats, -1), (file, 2), (raw[0], 4))]
    values = [*map(encode_datum, records[:3]), encode_record(records[3]), file]
    path = database(tmp_path, {b"%d" % n: value for n, value in enumerate(values)} | {b"__len__": pickle.dumps(5)})
    assert plain(fl.data.Lmdb(path)) == plain([*records, {"image": file}])
    assert plain(fl.data.Lmdb(path, key_filter=lambda key: key > b"3")) == [{"image": file}]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from([encode_datum, encode_record]), st.integers(0, 70_000), st.data())
def test_the_fast_path_agrees_with_protobuf_or_declines(encode, label, data):
    value = bytearray(encode({"image": np.arange(4, dtype=np.uint8).reshape(2, 1, 2), "label": label}))
    changes = data.draw(st.dictionaries(st.integers(0, len(value) - 1), st.integers(0, 60), max_size=2))
    for at, byte in changes.items():
        value[at] = byte
    fast = unpack_raw(np.frombuffer(value, np.uint8).copy(), np.array([0]), np.array([len(value)]))
    assert fast or changes
    if fast:
        assert plain([{"image": fast[0][0], "label": fast[1][0]}]) == plain([decode_value(bytes(value))])


def test_several_databases_and_single_files_read_as_one(tmp_path):
    records = list(digits(6))
    fl.data.write_lmdb(tmp_path / "a", records[:4])
    database(tmp_path / "b.mdb", {b"%d" % n: encode_datum(each) for n, each in enumerate(records[4:])}, subdir=False)
    source = fl.data.Lmdb([tmp_path / "a", tmp_path / "b.mdb", tmp_path / "a"], readahead=False, batch_size=10)
    assert np.array_equal(gather(source, "image"), [each["image"] for each in records + records[:4]])
    assert source.describe(5).endswith("b.mdb, key '1'")


def test_the_map_grows_and_the_index_is_cached_until_the_data_changes(tmp_path, cache):
    fl.data.write_lmdb(tmp_path / "db", digits(1500, (3, 32, 32)))
    before = sorted(os.listdir(tmp_path / "db"))
    old = fl.data.Lmdb(tmp_path / "db")
    (index,) = (cache / "indexes").iterdir()
    made = index.stat().st_ino
    assert (len(fl.data.Lmdb(tmp_path / "db")), index.stat().st_ino) == (1500, made)
    assert sorted(os.listdir(tmp_path / "db")) == before
    index.write_bytes(index.read_bytes()[100:])
    assert plain([fl.data.Lmdb(tmp_path / "db")[-1]]) == plain([old[1499]])
    database(tmp_path / "db", {b"more": encode_datum(old[0])})
    assert len(fl.data.Lmdb(tmp_path / "db")) == 1501
    with pytest.raises(DataError, match="changed since it was opened"):
        old[0]


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, monkeypatch, caplog):
    fl.data.write_lmdb(tmp_path / "db", digits(400, (3, 32, 32)))
    monkeypatch.setenv("FLOWLAYERS_CACHE", str(tmp_path / "db" / "data.mdb"))
    source = fl.data.Lmdb(tmp_path / "db", batch_size=50, shuffle="block", block_size=16, block_window=2)
    assert np.bincount(gather(source, "label")).tolist() == [100] * 4
    assert "set FLOWLAYERS_CACHE" in caplog.text


def test_a_copy_elsewhere_is_the_same_data(tmp_path):
    fl.data.write_lmdb(tmp_path / "a", digits(8))
    fl.data.write_lmdb(tmp_path / "other", digits(8, classes=3))
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    with (fl.data.Lmdb(tmp_path / "a") | fl.Prefetch()).run() as batches:
        next(batches)
    assert len(list((fl.data.Lmdb(tmp_path / "copy") | fl.Prefetch()).run(start=batches.position))) == 7
    with pytest.raises(SettingError, match="other data"):
        (fl.data.Lmdb(tmp_path / "other") | fl.Prefetch()).run(start=batches.position)


def test_bad_values_name_their_key(tmp_path):
    good = encode_datum(digits()[0])
    path = database(tmp_path, {b"a": good, b"b": b"hello", b"c": good[:50], b"d": b"", b"e": good * 9})
    with (fl.data.Lmdb(path, batch_size=5, max_bad_records=4, max_record_bytes=500) | fl.Prefetch()).run() as batches:
        assert next(batches).records.tolist() == [0]
    reasons = "'b': is not a Caffe Datum", "'c': is not", "'d': is empty", "over max_record_bytes=500"
    assert all(reason in message for reason, message in zip(reasons, batches.bad_records, strict=True))
    with pytest.raises(DataError, match=r"key 'a'.*decoder raise"):
        fl.data.Lmdb(path, decoder=json.loads)[0]


def test_bad_databases_are_named(tmp_path):
    (tmp_path / "text").write_text("not a database")
    fl.data.write_lmdb(tmp_path / "cut", digits(50, (3, 32, 32)))
    os.truncate(tmp_path / "cut" / "data.mdb", 40_000)
    cases = {
        "nowhere": "does not exist",
        ".": "no data.mdb",
        "text": "not an LMDB",
        "cut": "truncated",
        "empty": "no records",
    }
    database(tmp_path / "empty", {})
    for name, message in cases.items():
        with pytest.raises(DataError, match=message):
            fl.data.Lmdb(tmp_path / name)


def test_damage_anywhere_gives_records_or_a_data_error(tmp_path):
    fl.data.write_lmdb(tmp_path / "db", digits(60))
    sound, random, refused = (tmp_path / "db" / "data.mdb").read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        damaged = np.frombuffer(sound, np.uint8).copy()
        at = random.integers(0, len(sound) // 4096) * 4096 + random.choice([*range(160), *range(4000, 4096)], 4)
        damaged[at] = random.integers(0, 256, 4)
        damaged.tofile(tmp_path / "damaged.mdb")
        try:
            fl.data.Lmdb(tmp_path / "damaged.mdb").labels()
        except DataError:
            refused += 1
    assert 20 < refused < 300


def test_caffes_own_databases(shared):
    stored = gather(fl.data.Lmdb(shared / "caffe/raw_lmdb", batch_size=50) | fl.parsers.Image(), "image")
    np.testing.assert_allclose(stored.mean(0), read_mean(shared / "caffe/raw_mean.binaryproto"), atol=1e-3)
    name, label = (shared / "caffe/raw_lmdb.txt").read_text().split()[:2]
    bgr = cv2.resize(cv2.imread(str(shared / "photos" / name)), (20, 24)).transpose(2, 0, 1)
    assert np.abs(stored[0] - bgr).mean() < 1
    told = fl.data.Lmdb(shared / "caffe/raw_lmdb", color_order="bgr", batch_size=50)
    centred = gather(told | fl.parsers.Image(mean_file=shared / "caffe/raw_mean.binaryproto"), "image")
    np.testing.assert_allclose(centred, (stored - stored.mean(0))[:, ::-1], atol=1e-3)
    assert told[0]["label"] == int(label)
    assert gather(fl.data.Lmdb(shared / "caffe/encoded_lmdb") | fl.parsers.Image(16), "image").shape == (20, 3, 16, 16)
