"""The index that is stored beside the data: what it saves, what it notices, and what it never changes."""

import shutil
import tarfile
import zlib
from pathlib import Path

import lmdb
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.data import index_file
from flowlayers.data.checksums import checksums, joined_checksum
from flowlayers.data.detect import open_source
from flowlayers.data.stored_index import StoredIndex
from flowlayers.errors import DataError
from flowlayers.tools.pack import pack
from tests.data.archives import numbered, overwritten, saved, tar_bytes
from tests.data.server import serving
from tests.stream.forking import in_a_fork
from tests.stream.sources import digits, gather, plain

FORMS = {
    "lmdb": ("data.mdb", {}),
    "shard": ("shard.dat", {"format": "shard"}),
    "a.tar": ("", {}),
    "tars": ("000000.tar", {"shard_size": 7}),
}


def index(*arguments):
    return CliRunner().invoke(main, ["index", *map(str, arguments)], catch_exceptions=False)


def is_stored(source):
    return isinstance(source._index, StoredIndex)


def summary(source):
    keys = [source.describe(number) for number in range(len(source))]
    return plain(source), keys, source.classes, source.color_order, source.damage, source.fingerprint()


def flip(path, record):
    """Changes one pixel of a record in a file."""
    data = path.read_bytes()
    at = data.index(record["image"].tobytes()) + 20
    saved(path, overwritten(data, at, bytes([data[at] ^ 1])))


@given(st.lists(st.binary(max_size=70), min_size=1, max_size=5))
def test_checksums_are_zlibs(values):
    data = np.frombuffer(b"".join(values), np.uint8).copy()
    assert checksums(data, np.array([len(value) for value in values])).tolist() == list(map(zlib.crc32, values))
    first, second = values[0], values[-1] * 2000
    assert joined_checksum(zlib.crc32(first), zlib.crc32(second), len(second)) == zlib.crc32(first + second)


@pytest.mark.parametrize("name", FORMS)
def test_a_changed_bit_in_packed_data_is_a_named_bad_record(tmp_path, name):
    file, options = FORMS[name]
    pack(digits(20), tmp_path / "out" / name, **options)
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile) / name
    assert plain(open_source([str(copy)])) == plain(digits(20))
    flip(copy / file, digits(20)[0])
    with pytest.raises(DataError, match=r"key '00000000': does not match its checksum"):
        gather(open_source([str(copy)], batch_size=8), "label")
    assert np.array_equal(gather(open_source([str(copy)], max_bad_records=1), "image"), gather(digits(20), "image")[1:])

    refused = index(copy)
    assert refused.exit_code == 1 and "1 of its records, such as '00000000', no longer match" in refused.output
    assert index(copy, "--overwrite").output == "Indexed 20 records.\n"
    assert is_stored(source := open_source([str(copy)])) and len(plain(source)) == 20


TREES = {
    "samples": [numbered(range(3)), {"x.left.png": b"1", "x.right.png": b"2", "x.cls": b"1"}, {}, numbered([5])],
    "a tar for each class": [{f"pets/{name}/{n}.jpg": b"%d" % n for n in range(3)} for name in ("cat", "dog", "eel")],
    "class folders": [{f"{name}/{n}{name}.jpg": b"%d" % n for name in "abc"[n:]} for n in range(3)],
}


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("pattern", ["*", "[12].tar", "0.tar"])
@pytest.mark.parametrize("key_ends", ["auto", "last_dot"])
def test_any_choice_of_indexed_tars_reads_as_it_did_without(tmp_path, tree, pattern, key_ends):
    for number, members in enumerate(TREES[tree]):
        saved(tmp_path / f"{number}.tar", tar_bytes(members))
    before = summary(fl.data.Tar(tmp_path / pattern, key_ends=key_ends))
    assert index(tmp_path).exit_code == 0
    assert summary(source := fl.data.Tar(tmp_path / pattern, key_ends=key_ends)) == before
    differs = [("samples", "*", "last_dot"), ("samples", "[12].tar", "last_dot")]
    assert is_stored(source) != ((tree, pattern, key_ends) in differs or (tree, pattern) == (list(TREES)[1], "0.tar"))


def test_damage_and_key_filters_are_kept(tmp_path):
    saved(tmp_path / "0.tar", tar_bytes(numbered(range(9)))[:9000])
    saved(tmp_path / "1.tar", tar_bytes(numbered(range(9, 14))))
    before = summary(fl.data.Tar(tmp_path, key_filter=lambda key: key != b"010"))
    assert "0.tar: is truncated" in index(tmp_path).output
    assert is_stored(source := fl.data.Tar(tmp_path, key_filter=lambda key: key != b"010"))
    assert summary(source) == before and len(source.damage) == 1


def test_other_programs_still_read_the_tars_and_parts_of_a_folder_are_indexed_apart(tmp_path):
    for number, name in enumerate(["train-0", "train-1", "val-0", "val-1", "test"]):
        saved(tmp_path / f"{name}.tar", tar_bytes(numbered([number])))
    tars = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for pattern in ("train-*", "val-*", "test.tar"):
        assert index(tmp_path / pattern).exit_code == 0
    assert {path: path.read_bytes() for path in tars} == tars
    assert {path.name for path in set(tmp_path.iterdir()) - set(tars)} == {
        "flowlayers.index",
        "test.tar.flowlayers.index",
    }
    assert is_stored(source := open_source([str(tmp_path / "*")])) and source.labels().tolist() == [4, 0, 1, 2, 3]


def add_within_the_padding(path):
    with tarfile.open(path, "a") as archive:
        archive.addfile(tarfile.TarInfo("002.bin"))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: saved(path, tar_bytes(numbered(range(30)))),
        lambda path: saved(path, tar_bytes(numbered([7, 8]))),
        lambda path: saved(path.with_name("2.tar"), tar_bytes(numbered([7]))),
        add_within_the_padding,
        lambda path: saved(index := path.with_name("flowlayers.index"), index.read_bytes()[:-3]),
        lambda path: saved(index := path.with_name("flowlayers.index"), overwritten(index.read_bytes(), 40, b"xx")),
        lambda path: saved(path.with_name("flowlayers.index"), b"<html>"),
    ],
)
def test_an_index_that_does_not_describe_the_files_is_passed_over(tmp_path, caplog, change):
    for number in range(2):
        saved(tmp_path / f"{number}.tar", tar_bytes(numbered([0, 1])))
    index(tmp_path)
    change(tmp_path / "1.tar")
    found = summary(fl.data.Tar(tmp_path))
    assert "index" in caplog.text
    assert index(tmp_path).exit_code == 0 and is_stored(fl.data.Tar(tmp_path))
    (tmp_path / "flowlayers.index").unlink()
    assert found == summary(fl.data.Tar(tmp_path))


def test_an_lmdb_that_has_been_written_to_is_scanned_again(tmp_path):
    pack(digits(5), tmp_path / "db")
    for _ in range(4):  # Later commits reuse pages, so that the file keeps its size.
        index(tmp_path / "db")
        with lmdb.open(str(tmp_path / "db")) as database, database.begin(write=True) as transaction:
            transaction.delete(next(transaction.cursor().iternext(values=False)))
            left = transaction.stat()["entries"]
        assert plain(fl.data.Lmdb(tmp_path / "db")) == plain(digits(5))[-left:]


def test_a_damaged_part_and_a_later_version_are_errors(tmp_path):
    pack(digits(20), tmp_path / "t", shard_size=10)
    path = tmp_path / "t" / "flowlayers.index"
    whole = path.read_bytes()
    saved(path, overwritten(whole, len(whole) - 9, b"xx"))
    source = fl.data.Tar(tmp_path / "t")
    assert source[9]["label"] == 1
    with pytest.raises(DataError, match=r"flowlayers\.index is damaged.*flowlayers index"):
        source[10]
    assert index(tmp_path / "t").exit_code == 0 and len(plain(fl.data.Tar(tmp_path / "t"))) == 20
    saved(path, overwritten(whole, 16, b"\2"))
    with pytest.raises(DataError, match="has version 2; this flowlayers reads version 1"):
        fl.data.Tar(tmp_path / "t")


@pytest.mark.parametrize(("column", "value"), [(1, -5), (2, -1), (2, 1 << 40), (3, 9)])
def test_a_record_outside_its_file_is_refused_whatever_the_checksums_say(tmp_path, monkeypatch, column, value):
    to_bytes = index_file.Part.to_bytes

    def wrong(part):
        spans = part.spans.copy()
        spans[1, column] = value
        return to_bytes(index_file.Part(part.sizes, spans, part.checksums, part.keys))

    monkeypatch.setattr(index_file.Part, "to_bytes", wrong)
    pack(digits(3), tmp_path / "a.tar")
    with pytest.raises(DataError, match="do not fit their file"):
        fl.data.Tar(tmp_path / "a.tar")[0]


@pytest.mark.parametrize(("name", "write"), [("lmdb", "write_lmdb"), ("shard", "write_shard"), ("a.tar", "write_tar")])
def test_overwriting_indexed_data_renews_the_index(tmp_path, name, write):
    pack(digits(6), tmp_path / name, **FORMS[name][1])
    other = [record | {"image": 255 - record["image"]} for record in digits(6)]
    getattr(fl.data, write)(tmp_path / name, other, overwrite=True)
    assert is_stored(source := open_source([str(tmp_path / name)])) and plain(source) == plain(other)


def test_overwriting_one_tar_of_a_folder_leaves_the_others_indexed(tmp_path):
    pack(digits(6), tmp_path / "t", shard_size=3)
    other = [record | {"image": 255 - record["image"]} for record in list(digits(6))[:3]]
    fl.data.write_tar(tmp_path / "t" / "000000.tar", other, overwrite=True)
    assert is_stored(source := fl.data.Tar(tmp_path / "t")) and plain(source) == plain(other) + plain(digits(6))[3:]


def test_appending_does_not_hide_a_damaged_record(tmp_path):
    pack(digits(6), tmp_path / "s", format="shard")
    flip(tmp_path / "s" / "shard.dat", digits(6)[2])
    pack(digits(3), tmp_path / "s", append=True)
    with (fl.data.Shard(tmp_path / "s", max_bad_records=1) | fl.Prefetch()).run() as batches:
        assert [batch.records[0] for batch in batches] == [0, 1, 3, 4, 5, 6, 7, 8]


def test_what_cannot_have_an_index_is_refused(tmp_path):
    (tmp_path / "photos" / "cat").mkdir(parents=True)
    saved(tmp_path / "a.tar", tar_bytes(numbered([1])))
    saved(tmp_path / "a.tar.gz", zlib.compress(tar_bytes(numbered([1])), wbits=31))
    with serving(tmp_path) as server:
        cases = {
            tmp_path / "photos": "only tars",
            tmp_path / "a.tar.gz": "index=False",
            f"{server.url}/a.tar": "where they are",
        }
        for path, text in cases.items():
            assert (result := index(path)).exit_code == 1 and text in result.output
    assert not list(tmp_path.rglob("*.index"))


@pytest.mark.parametrize("shuffle", [False, True, "block"])
def test_the_first_batch_from_a_server_costs_under_3_percent(tmp_path, shuffle):
    for number in range(40):
        saved(tmp_path / f"{number}.tar", tar_bytes(numbered(range(30 * number, 30 * number + 30), 8000)))
    index(tmp_path)
    total = sum(path.stat().st_size for path in tmp_path.iterdir())
    with serving(tmp_path) as server:
        so_far = fl.parsers.Map(lambda record: record | {"sent": sum(size for _, size in server.sent)})
        source = fl.data.Tar(f"{server.url}/{{0..39}}.tar", batch_size=8, shuffle=shuffle)
        batch = next((source | so_far).epoch(0))
        assert batch["label"].tolist() == batch.records.tolist() and batch["sent"].max() < 0.03 * total


@pytest.mark.parametrize("ranges", [True, False])
def test_a_remote_shard_is_opened_and_checked_when_it_is_first_read(tmp_path, ranges):
    for number in range(4):
        saved(tmp_path / f"a {number}.tar", tar_bytes(numbered([number])))
    index(tmp_path)
    saved(tmp_path / "a 2.tar", tar_bytes(numbered([7])))
    with serving(tmp_path, ranges) as server:
        source = fl.data.Tar(f"{server.url}/a%20{{0..3}}.tar", max_bad_records=9)
        assert source[1]["label"] == 1 and in_a_fork(lambda: source[1]["label"]) == 1
        assert {name for name, _ in server.sent} == {"flowlayers.index", "a%200.tar", "a%201.tar"}
        with pytest.raises(DataError, match=r"2\.tar has changed since .*flowlayers\.index was made"):
            gather(source, "label")


def test_an_index_of_version_1_opens(tmp_path):
    """`flowlayers pack` wrote version1/indexed from `digits(5)`, in tars of 3. It must never be made again."""
    folder = shutil.copytree(Path(__file__).with_name("version1") / "indexed", tmp_path / "t")
    assert is_stored(source := fl.data.Tar(folder)) and plain(source) == plain(digits(5))
    flip(folder / "000001.tar", digits(5)[4])
    with pytest.raises(DataError, match="checksum"):
        fl.data.Tar(folder)[4]


@pytest.mark.parametrize(("key", "message"), [(None, "has new damage"), ("006", "such as '006', no longer match")])
def test_a_damaged_header_does_not_let_a_new_index_hide_decay(tmp_path, key, message):
    path = saved(tmp_path / "a.tar", data := tar_bytes(numbered(range(10))))
    assert index(tmp_path).exit_code == 0
    data = overwritten(data, data.index(b"003.txt"), b"q")
    saved(path, overwritten(data, data.index(b"006.txt") + 600, b"q") if key else data)
    refused = index(tmp_path)
    assert refused.exit_code == 1 and message in " ".join(refused.output.split())
    assert index(tmp_path, "--overwrite").exit_code == 0
