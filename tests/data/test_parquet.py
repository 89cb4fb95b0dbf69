"""What is particular to Parquet: types, Hugging Face's metadata, row groups, and damage."""

import decimal
import shutil
import threading

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.data import row_groups
from flowlayers.data.source import NO_LABEL
from flowlayers.data.table_parquet import ParquetRows
from flowlayers.errors import DataError
from tests.data.server import serving
from tests.data.tables import class_label, write_table
from tests.stream.sources import gather, plain


def picture(number):
    return np.random.default_rng(number).bytes(1000)


def numbered(path, numbers, group=20, **options):
    images = [{"bytes": picture(number), "path": f"{number}.jpg"} for number in numbers]
    columns = {"image": pa.array(images, pa.struct({"bytes": pa.binary(), "path": pa.string()}))}
    columns |= {"label": pa.array([number % 3 for number in numbers], pa.int64()), "n": pa.array(numbers, pa.int64())}
    return write_table(path, columns, {"label": class_label("owl", "ant", "bee")}, row_group_size=group, **options)


@pytest.fixture
def decoded(monkeypatch):
    """The row groups that have been decoded, in order."""
    groups, decode = [], ParquetRows._decode
    monkeypatch.setattr(ParquetRows, "_decode", lambda self, group: groups.append(group) or decode(self, group))
    return groups


@given(st.lists(st.integers(0, 9), min_size=1, max_size=3).filter(any), st.integers(1, 7), st.integers(1, 5))
def test_each_row_is_found_however_the_files_and_groups_are_cut(tmp_path_factory, sizes, group, batch_size):
    folder, starts = tmp_path_factory.mktemp("table"), np.cumsum([0, *sizes])
    for part in range(len(sizes)):
        numbered(folder / f"part-{part}.parquet", list(range(starts[part], starts[part + 1])), group)
    (folder / "_SUCCESS").touch()
    for batch in fl.Stream(fl.data.Table(folder, shuffle=True, batch_size=batch_size)).epoch(0):
        assert batch["image"].tolist() == list(map(picture, batch.records))
        assert (batch["n"].tolist(), batch["label"].tolist()) == (batch.records.tolist(), (batch.records % 3).tolist())


def test_hugging_faces_class_names_keep_their_order_and_follow_classes(tmp_path):
    path = numbered(tmp_path / "t.parquet", [0, 1, 2])
    for classes, labels in [(None, [0, 1, 2]), (["ant", "cat", "bee", "owl"], [3, 0, 2]), (list("xyz"), [0, 1, 2])]:
        source = fl.data.Table(path, classes=classes)
        assert source.classes == (classes or ["owl", "ant", "bee"])
        assert source.labels().tolist() == gather(source, "label").tolist() == labels
    with pytest.raises(DataError, match="classes that are not in classes=: 'bee'"):
        fl.data.Table(path, classes=["ant", "owl"])


def test_a_label_that_names_no_class_is_missing_or_bad(tmp_path):
    columns = {"image": [b"a"] * 4, "label": [1, -1, None, 2]}
    source = fl.data.Table(write_table(tmp_path / "t.parquet", columns, {"label": class_label("crane", "crane")}))
    assert [source[index].get("label") for index in range(3)] == [1, None, None]
    assert source.labels().tolist() == [1, NO_LABEL, NO_LABEL, NO_LABEL]
    with pytest.raises(DataError, match="row 3: has the label 2, but the file names only 2 classes"):
        source[3]


@pytest.mark.parametrize("feature", [[class_label(*"cab")], {"feature": class_label(*"cab"), "_type": "List"}])
def test_lists_of_class_labels_are_multi_hot(tmp_path, feature):
    path = write_table(tmp_path / "t.parquet", {"image": [b"a"] * 2, "label": [[0, 1], [2, 1]]}, {"label": feature})
    assert gather(fl.data.Table(path), "label").tolist() == [[1, 1, 0], [0, 1, 1]]
    assert gather(fl.data.Table(path, classes=list("abc")), "label").tolist() == [[1, 0, 1], [1, 1, 0]]


def test_files_whose_classes_differ_are_refused(tmp_path):
    for name in ("ab", "ba"):
        write_table(tmp_path / f"{name}.parquet", {"image": [b"a"], "label": [0]}, {"label": class_label(*name)})
    with pytest.raises(DataError, match="give different class names"):
        fl.data.Table(tmp_path)


def test_other_columns_keep_their_types(tmp_path):
    (tmp_path / "b.png").write_bytes(b"on disk")
    columns = {
        "image": [{"bytes": b"inside", "path": "b.png"}, {"bytes": None, "path": "b.png"}],
        "mask": [{"bytes": b"m", "path": None}] * 2,
        "age": pa.array([3, 200], pa.uint8()),
        "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "boxes": pa.array([[[1, 2, 3, 4]], []], pa.list_(pa.list_(pa.int16()))),
        "kind": pa.array(["x", "y"]).dictionary_encode(),
        "taken": pa.array([1, 86_400 * 10**9], pa.timestamp("ns")),
        "price": [decimal.Decimal("0.10"), decimal.Decimal("2.50")],
        "__index_level_0__": [8, 9],
    }
    batch = next(fl.Stream(fl.data.Table(write_table(tmp_path / "t.parquet", columns), batch_size=2)).epoch(0))
    assert list(batch) == list(columns)[:-1]
    assert [batch[name].tolist() for name in ("image", "mask", "age", "vector", "kind")] == [
        *([b"inside", b"on disk"], [b"m", b"m"], [3, 200], [[1, 2], [3, 4]], ["x", "y"])
    ]
    assert (batch["taken"][0], batch["price"].tolist()) == ("1970-01-01 00:00:00.000000001", [0.1, 2.5])
    assert (batch["age"].dtype, batch["vector"].dtype, batch["boxes"][0].dtype) == (np.uint8, np.float32, np.int16)


def test_opening_decodes_nothing_and_a_group_that_fits_is_decoded_once(tmp_path, decoded):
    source = fl.data.Table(numbered(tmp_path / "t.parquet", list(range(100))), shuffle=True, batch_size=8, readers=3)
    source.fingerprint(), source.split(0.2), source.describe(50)
    assert decoded == []
    assert sum(len(batch.records) for batch in fl.Stream(source).run(epochs=2)) == 200
    assert sorted(decoded) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("order", [{}, {"world_size": 20}, {"shuffle": "block", "block_size": 20, "block_window": 2}])
def test_a_large_table_in_order_is_read_in_bounded_memory(tmp_path, monkeypatch, decoded, cache, order):
    monkeypatch.setattr(row_groups, "MEMORY_BYTES", 200_000)
    source = fl.data.Table(numbered(tmp_path / "t.parquet", list(range(600))), batch_size=20, **order)
    for batch in fl.Stream(source).run(epochs=2):
        assert batch["image"].tolist() == list(map(picture, batch.records))
        assert sum(kept.size for kept in list(source._table._cache.get()._kept.values())) <= 200_000
    assert len(decoded) <= 2 * 30 * (2 if "shuffle" in order else 1)
    assert not (cache / "row-groups").exists()


def test_a_large_shuffled_table_is_unpacked_once_for_all_runs(tmp_path, monkeypatch, decoded, cache, caplog):
    def check(numbers):
        source = fl.data.Table(path, shuffle=True, batch_size=8)
        decoded.clear()
        for batch in fl.Stream(source).epoch(0):
            assert batch["image"].tolist() == [picture(numbers[index]) for index in batch.records]
        return len(decoded)

    monkeypatch.setattr(row_groups, "MEMORY_BYTES", 300_000)
    path = numbered(tmp_path / "t.parquet", numbers := list(range(3000)), 100)
    assert check(numbers) < 100
    assert caplog.text.count("are being unpacked") == 1
    assert check(numbers) <= 2  # the groups that stayed in memory
    next((cache / "row-groups").iterdir()).write_bytes(b"damaged")
    assert 0 < check(numbers) < 30
    numbered(path, numbers[::-1], 100)
    assert check(numbers[::-1]) >= 30


def test_with_no_room_on_the_disk_it_is_slow_but_right(tmp_path, monkeypatch, cache, caplog):
    monkeypatch.setattr(row_groups, "MEMORY_BYTES", 300_000)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    source = fl.data.Table(numbered(tmp_path / "t.parquet", list(range(2000)), 100), shuffle=True, batch_size=8)
    assert sorted(gather(source, "n")) == list(range(2000))
    assert (caplog.text.count("has no room"), list(cache.iterdir())) == (1, [])


def test_a_remote_group_costs_one_request(tmp_path):
    path = numbered(tmp_path / "t.parquet", list(range(100)))
    with serving(tmp_path) as server:
        source = fl.data.Table(f"{server.url}/t.parquet", batch_size=8)
        before = server.requests
        assert gather(source, "n").tolist() == list(range(100))
        assert server.requests - before == 5
        assert source.fingerprint() == fl.data.Table(path).fingerprint()


def test_the_remote_groups_of_a_batch_are_fetched_side_by_side(tmp_path):
    numbered(tmp_path / "t.parquet", list(range(60)))
    with serving(tmp_path) as server:
        source, together = fl.data.Table(f"{server.url}/t.parquet", batch_size=60, retries=0), threading.Barrier(3)
        server.before_reply = lambda method, name: together.wait(20)
        assert gather(source, "n").tolist() == list(range(60))


def test_a_remote_glob(tmp_path):
    memory = fsspec.filesystem("memory")
    for part in range(2):
        memory.pipe(f"{tmp_path}/{part}.parquet", numbered(tmp_path / "t.parquet", [part, part + 2]).read_bytes())
    assert gather(fl.data.Table(f"memory://{tmp_path}/*.parquet"), "n").tolist() == [0, 2, 1, 3]
    memory.rm(str(tmp_path), recursive=True)


def test_a_damaged_group_is_its_own_bad_records_and_a_changed_file_is_an_error(tmp_path):
    path = numbered(tmp_path / "t.parquet", list(range(60)), write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset + 5000] ^= 1
    path.write_bytes(data)
    unread = fl.data.Table(path, max_bad_records=60)
    with fl.Stream(fl.data.Table(path, max_bad_records=20, batch_size=8)).run() as batches:
        assert [n for batch in batches for n in batch["n"]] == [*range(20), *range(40, 60)]
    assert "t.parquet, row 20: is in row group 1, which is damaged" in batches.bad_records[0]
    path.write_bytes(data[:-100])
    with pytest.raises(DataError, match="has changed since it was opened"):
        gather(unread, "n")
    with pytest.raises(DataError, match="not a whole Parquet file"):
        fl.data.Table(path)


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_changed_byte_is_at_worst_a_data_error(tmp_path, where, change):
    columns = {"image": [b"a", b"b", b"c"], "label": list("xyx"), "v": [[1], [], [2]]}
    data = bytearray(write_table(tmp_path / "t.parquet", columns, row_group_size=2).read_bytes())
    data[int(where * len(data))] ^= change
    (tmp_path / "t.parquet").write_bytes(data)
    try:
        assert len(plain(fl.data.Table(tmp_path / "t.parquet"))) <= 3
    except DataError as error:
        assert "t.parquet" in str(error)
