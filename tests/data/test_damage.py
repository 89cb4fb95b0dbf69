"""No record of a tar, a shard or an LMDB vanishes without a word, and damage costs only the records that it touches."""

import json
import struct
import tarfile

import lmdb
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.data import index
from flowlayers.data.values import encode_datum, encode_record
from flowlayers.errors import DataError
from tests.data.archives import numbered, overwritten, saved, shard_tuples, tar_bytes, tuple_bytes
from tests.stream.sources import digits, encoded, gather, plain, scene

SAMPLE = 2560  # the bytes of one sample of `numbered`: a header, two blocks of text, a header and a label


def tar_of(tmp_path, data, **options):
    return fl.data.Tar(saved(tmp_path / "a.tar", data), **options)


def labels_of(source):
    """The labels, each checked against the text beside it."""
    records = list(source)
    assert all(record["txt"] == str(record["label"]).ljust(600, "x") for record in records)
    return [record["label"] for record in records]


@pytest.mark.parametrize(
    ("at", "new", "lost"),
    [
        (0, bytes(512), [0]),
        (3 * SAMPLE, bytes(512), [3]),
        (3 * SAMPLE + 1536, bytes(512), [3]),
        (3 * SAMPLE + 1536, bytes(1024), [3]),
        (4 * SAMPLE, bytes(SAMPLE), [4]),
        (4 * SAMPLE + 1536, bytes(1024), [4]),
        (3 * SAMPLE + 1000, bytes(4096), [3, 4]),
        (3 * SAMPLE + 2048, bytes(3072), [3, 4]),
        (3 * SAMPLE + 130, b"7", [3]),
        (3 * SAMPLE, b"\xa5" * 700, [3]),
        (2 * SAMPLE, bytes(6 * SAMPLE), [2, 3, 4, 5, 6, 7]),
        (9 * SAMPLE, bytes(1024), [9]),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else None,
)
def test_a_damaged_stretch_of_a_tar_is_a_bad_record(tmp_path, at, new, lost):
    source = tar_of(tmp_path, overwritten(tar_bytes(numbered(range(10))), at, new))
    assert labels_of(source) == [number for number in range(10) if number not in lost]
    with pytest.raises(DataError, match=r"a\.tar: .*(damaged|zeros) from byte"):
        gather(source, "label")
    assert len(gather(source.with_settings(max_bad_records=1), "label")) == 10 - len(lost)


def test_each_stretch_counts_and_missing_bytes_do_not_hide_the_rest(tmp_path):
    data = overwritten(tar_bytes(numbered(range(10))), 7 * SAMPLE, bytes(512))
    source = tar_of(tmp_path, data[: 2 * SAMPLE + 100] + data[2 * SAMPLE + 137 :])
    assert (labels_of(source), len(source.damage)) == ([0, 1, 3, 4, 5, 6, 8, 9], 2)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_zeroed_long_name_is_damage(tmp_path, format):
    data = tar_bytes({f"{'n' * 120}{number}.txt": b"text" for number in range(3)}, format)
    source = tar_of(tmp_path, overwritten(data, 2048 + 512, bytes(512)))
    assert len(source.damage) == 1
    assert [source.key(0), source.key(len(source) - 1)] == ["n" * 120 + "0", "n" * 120 + "2"]


def test_an_unfinished_download_of_full_length_is_told(tmp_path, caplog):
    data = tar_bytes(numbered(range(20)))
    inside = tar_of(tmp_path, data[: 4 * SAMPLE + 700].ljust(len(data), b"\0"))
    assert labels_of(inside) == [0, 1, 2, 3] and "unfinished download" in inside.damage[0]
    between = tar_of(tmp_path, data[: 4 * SAMPLE].ljust(len(data), b"\0"))
    assert labels_of(between) == [0, 1, 2, 3] and "unfinished download" in caplog.text


def test_any_ordinary_padding_is_no_damage(tmp_path, caplog):
    bare = tar_bytes(numbered(range(4)), padded=False)
    for data in (bare, bare[:-512], bare.ljust(20480, b"\0"), bare.ljust(1 << 20, b"\0")):
        source = tar_of(tmp_path, data)
        assert (labels_of(source), source.damage, caplog.text) == ([0, 1, 2, 3], (), "")


@pytest.mark.parametrize("padded", [(True, True, True), (False, False, False), (False, True, True)])
@pytest.mark.parametrize("parts", [[range(3), range(3, 7), range(7, 8)], [range(3), range(2), range(3)]])
def test_tars_joined_with_cat_read_as_the_separate_files_do(tmp_path, caplog, padded, parts):
    source = tar_of(tmp_path, b"".join(tar_bytes(numbered(n), padded=p) for n, p in zip(parts, padded, strict=True)))
    assert (labels_of(source), source.damage) == ([number for part in parts for number in part], ())
    assert "3 tars joined end to end" in caplog.text


def test_zeroed_samples_that_leave_just_what_cat_would_are_told(tmp_path, caplog):
    source = tar_of(tmp_path, overwritten(tar_bytes(numbered(range(6))), 3 * SAMPLE, bytes(SAMPLE)))
    assert labels_of(source) == [0, 1, 2, 4, 5]
    assert "members before byte 10240 have been overwritten with zeros" in caplog.text


def test_a_file_of_notes_at_a_joint_is_no_damage(tmp_path):
    source = tar_of(tmp_path, tar_bytes(numbered(range(3)) | {"README.md": b"Notes"}) + tar_bytes(numbered([3])))
    assert (len(source), source.damage) == (5, ())


@pytest.mark.parametrize(("write", "read"), [(fl.data.write_tar, fl.data.Tar), (fl.data.write_shard, fl.data.Shard)])
def test_a_file_of_zeros_among_sound_ones_is_told(tmp_path, caplog, write, read):
    write(tmp_path / "sound", digits(3))
    assert len(read([tmp_path / "sound", saved(tmp_path / "blank", bytes(1 << 16))])) == 3
    assert "blank holds no" in caplog.text


def test_our_own_tars_can_be_joined(tmp_path):
    fl.data.write_tar(tmp_path / "t", digits(7, classes=2), shard_size=3, color_order="bgr")
    source = tar_of(tmp_path, b"".join(path.read_bytes() for path in sorted((tmp_path / "t").iterdir())))
    assert (plain(source), source.color_order) == (plain(digits(7, classes=2)), "bgr")


def test_other_data_behind_a_tar_is_a_bad_record(tmp_path):
    assert "damaged from byte" in tar_of(tmp_path, tar_bytes(numbered(range(2))) + b"\x1f\x8b" * 400).damage[0]
    assert tar_of(tmp_path, tar_bytes(numbered(range(2))) + b"\n").damage == ()


def test_a_zeroed_label_is_a_bad_record(tmp_path):
    with pytest.raises(DataError, match=r"key '001'.*zero bytes"):
        tar_of(tmp_path, overwritten(tar_bytes(numbered(range(3))), SAMPLE + 2048, bytes(512)))[1]


def test_an_index_of_an_earlier_release_is_not_used(tmp_path, monkeypatch):
    path = saved(tmp_path / "a.tar", tar_bytes(numbered(range(2), 300_000)) * 2)
    with monkeypatch.context() as earlier:
        earlier.setattr(index, "VERSION", 1)
        earlier.setattr(fl.data.Tar, "_list", lambda self, file, right=fl.data.Tar._list: right(self, file)[:1])
        assert len(fl.data.Tar(path)) == 2
    assert len(fl.data.Tar(path)) == 4


def test_warnings_are_repeated_from_a_cached_index(tmp_path, caplog):
    path = saved(tmp_path / "a.tar", tar_bytes(numbered(range(2), 300_000)) * 2)
    assert len(fl.data.Tar(path)) == len(fl.data.Tar(path))
    assert caplog.text.count("joined end to end") == 2


def sparse_digits():
    """Mostly zeros, like MNIST, with runs that look like lengths."""
    images = np.zeros((12, 1, 8, 8), np.uint8)
    images[:, 0, 2, 0], images[:, 0, 3], images[:, 0, 4, 0] = 8, 65, np.arange(1, 13)
    return [{"image": image, "label": number + 1} for number, image in enumerate(images)]


def photos():
    return [{"image": encoded(scene(8 + number, 8, number)), "label": number + 1} for number in range(12)]


VALUES = {
    "raw records": (sparse_digits, encode_record),
    "raw datums": (sparse_digits, encode_datum),
    "encoded records": (photos, encode_record),
    "image files": (photos, lambda record: record["image"]),
}


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("place", [0, 5, 10])
@pytest.mark.parametrize("length", ["key", "value"])
@pytest.mark.parametrize("change", ["zero", "huge", "longer", "shorter", "next key", "next tuple"])
def test_a_damaged_length_in_a_shard_costs_one_record(tmp_path, values, place, length, change):
    make, encode = VALUES[values]
    tuples = shard_tuples(make(), encode)
    sound = plain(fl.data.Shard(saved(tmp_path / "sound.dat", b"".join(tuples))))
    at = 0 if length == "key" else 16
    (old,) = struct.unpack_from("<Q", tuples[place], at)
    swallowed = len(tuples[place if length == "key" else place + 1])
    new = {"zero": 0, "huge": old + (1 << 40), "longer": old + 2, "shorter": old - 2, "next key": old + 16}
    tuples[place] = overwritten(tuples[place], at, struct.pack("<Q", new.get(change, old + swallowed)))
    source = fl.data.Shard(saved(tmp_path / "shard.dat", b"".join(tuples)))
    assert len(source.damage) == 1 and "damaged" in source.damage[0]
    if values == "image files" and length == "key" and change in ("zero", "huge") and place:
        del sound[place - 1]  # nothing says that this value's length was not the wrong one
        place -= 1
    assert plain(source) == sound[:place] + sound[place + 1 :]


def test_values_of_any_format_are_found_again_with_their_own_keys(tmp_path):
    tuples = [tuple_bytes(b"k%d" % n, json.dumps({"number": n}).encode()) for n in range(20)]
    tuples[7] = overwritten(tuples[7], 10, struct.pack("<Q", 1 << 30))
    source = fl.data.Shard(saved(tmp_path / "shard.dat", b"".join(tuples)), decoder=json.loads)
    assert [(source.key(i), source[i]) for i in range(19)] == [(f"k{n}", {"number": n}) for n in range(20) if n != 7]


def test_values_that_look_like_tuples_are_left_whole(tmp_path):
    values = [tuple_bytes(b"12345678", bytes(range(size))) for size in range(5, 10)]
    data = b"".join(tuple_bytes(struct.pack(">Q", n), value) for n, value in enumerate(values))
    source = fl.data.Shard(saved(tmp_path / "shard.dat", data), decoder=lambda value: {"value": value})
    assert ([record["value"] for record in source], source.damage) == (values, ())


def test_zeros_at_the_end_of_a_shard_are_told_if_records_would_fit(tmp_path, caplog):
    data = b"".join(shard_tuples(digits(3)))
    assert (len(fl.data.Shard(saved(tmp_path / "a.dat", data + bytes(8)))), caplog.text) == (3, "")
    assert len(fl.data.Shard(saved(tmp_path / "b.dat", data + bytes(4096)))) == 3
    assert "ends in 4096 bytes of zeros" in caplog.text


def test_appending_to_a_damaged_shard_keeps_the_records_behind_the_damage(tmp_path):
    tuples = shard_tuples(digits(6))
    tuples[2] = overwritten(tuples[2], 0, bytes(8))
    saved(tmp_path / "shard.dat", b"".join(tuples))
    fl.data.write_shard(tmp_path, digits(2), append=True)
    source, old = fl.data.Shard(tmp_path), plain(digits(6))
    assert (plain(source), source.damage, source.key(5)) == (old[:2] + old[3:] + plain(digits(2)), (), "00000006")
    assert [path.read_bytes() for path in tmp_path.glob("shard.dat.torn-*")] == [tuples[2]]


def test_an_lmdb_that_has_lost_its_last_commit_is_refused(tmp_path):
    with lmdb.open(str(tmp_path / "a.mdb"), subdir=False, lock=False) as database:
        for number, record in enumerate(digits(3)):
            with database.begin(write=True) as transaction:
                transaction.put(b"%d" % number, encode_datum(record))
        page = database.stat()["psize"]
    data = (tmp_path / "a.mdb").read_bytes()
    for at in (0, 96, 144):  # the whole page; its tree and number; its number alone
        with pytest.raises(DataError, match="which commit was the last"):
            fl.data.Lmdb(saved(tmp_path / "b.mdb", overwritten(data, page + at, bytes(page - at))))
