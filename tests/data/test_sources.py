"""Folders, lists, IDX files, arrays, and the ways in which sources combine."""

import gzip
import struct
from collections import Counter

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from tests.stream.sources import Numbers, digits, gather, idx, photo_folder, plain


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())


def test_class_folders_ignore_litter(tmp_path):
    touch(tmp_path, "b/é 1.JPG", "b/deep/2.v1.webp", "a/3.png", "a/._3.png", "a/Thumbs.db", "a/notes.txt", ".DS_Store")
    touch(tmp_path, ".cache/4.jpg", "a/.thumbs/5.jpg", "__MACOSX/a/3.png", "docs/readme.md")
    (tmp_path / "b/loop").symlink_to(tmp_path / "b")
    source = fl.data.Folder(tmp_path)
    assert source.classes == ["a", "b"]
    assert [(r["image"].decode(), r["label"]) for r in source] == [
        ("a/3.png", 0),
        ("b/deep/2.v1.webp", 1),
        ("b/é 1.JPG", 1),
    ]
    assert fl.data.Folder(tmp_path, classes=["z", "b", "a"]).labels().tolist() == [2, 1, 1]
    assert list(fl.data.Folder(tmp_path / "a")) == [{"image": b"a/3.png"}]


@pytest.mark.parametrize("text", ["a 1.jpg 3\né.jpg 0", "\ufeffa 1.jpg\t3 \r\n\r\n# note\r\n  é.jpg   0\r\n\r\n"])
def test_list_files(tmp_path, text):
    touch(tmp_path, "images/a 1.jpg", "images/é.jpg")
    (tmp_path / "list.txt").write_bytes(text.encode())
    source = fl.data.Folder(tmp_path / "list.txt", root=tmp_path / "images")
    assert [(r["image"].decode(), r["label"]) for r in source] == [("images/a 1.jpg", 3), ("images/é.jpg", 0)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a.jpg 1\n\na.jpg cat\n", "line 3: expected a path, a space and a whole number"),
        (b"a.jpg\na.jpg 1\n", "line 2: expected a path alone"),
        ("a.jpg 1".encode("utf-16"), "UTF-8"),
        (b"\n", "holds no images"),
        (b"b.jpg 1", "root="),
    ],
)
def test_bad_list_files(tmp_path, data, message):
    touch(tmp_path, "a.jpg")
    (tmp_path / "list.txt").write_bytes(data)
    with pytest.raises(DataError, match=message):
        fl.data.Folder(tmp_path / "list.txt")


def test_missing_empty_and_oversized_files_are_bad_records(tmp_path):
    source = fl.data.Folder(photo_folder(tmp_path), batch_size=6, max_bad_records=3, max_record_bytes=6 << 20)
    (tmp_path / "cat/0.jpg").unlink()
    for name, size in (("cat/2.jpg", 0), ("cat/4.jpg", 7 << 20), ("dog/1.jpg", 5 << 20)):
        (tmp_path / name).write_bytes(bytes(size))
    with (source | fl.Prefetch()).run() as batches:
        assert next(batches)["image"].tolist() == [path.read_bytes() for path in sorted(tmp_path.glob("dog/*"))]
    reasons = "0.jpg: cannot be read", "2.jpg: is an empty file", "4.jpg: is 7340032 bytes long"
    assert all(reason in message for reason, message in zip(reasons, batches.bad_records, strict=True))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_files(tmp_path, pack):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    (tmp_path / "x").write_bytes(pack(idx(images)))
    (tmp_path / "y").write_bytes(pack(idx([7, 300], ">i4")))
    batch = next(
        (fl.data.Idx(tmp_path / "x", tmp_path / "y", batch_size=2) | fl.parsers.Image() | fl.parsers.Label()).epoch(0)
    )
    assert (batch["image"].tolist(), batch["label"].tolist()) == (images[:, None].tolist(), [7, 300])
    huge = struct.pack(">2xBB3I", 8, 3, 2**31, 2**31, 9)
    for data, message in (
        (idx(images)[:-1], "truncated"),
        (huge, "truncated"),
        (b"hello", "not an IDX"),
        (idx(images[:1]), "2 labels"),
    ):
        (tmp_path / "x").write_bytes(pack(data))
        with pytest.raises(DataError, match=message):
            fl.data.Idx(tmp_path / "x", tmp_path / "y")


def test_arrays_may_be_memory_maps_and_must_be_equally_long(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5))
    assert gather(fl.data.Arrays({"n": np.load(tmp_path / "a.npy", mmap_mode="r")}, batch_size=2), "n").tolist() == [
        *range(5)
    ]
    with pytest.raises(DataError, match="'a': 2, 'b': 3"):
        fl.data.Arrays({"a": [1, 2], "b": [1, 2, 3]})


def test_any_sequence_is_a_source():
    assert gather(fl.data.Records([(np.zeros((2, 2)), 4), (np.ones((2, 2)), 5)]), "label").tolist() == [4, 5]


def test_a_split_is_seeded_stratified_and_complete():
    source = fl.data.Arrays(
        {"label": np.repeat([0, 1, 2], [50, 30, 5]), "n": np.arange(85)}, batch_size=8, shuffle=True
    )
    training, validation = source.split(0.2, seed=1)
    held = gather(validation, "n").tolist()
    assert Counter(validation.labels().tolist()) == {0: 10, 1: 6, 2: 1}
    assert sorted([*gather(training, "n"), *held]) == list(range(85))
    assert held == sorted(held) == gather(source.split(0.2, seed=1)[1], "n").tolist()
    assert held != gather(source.split(0.2, seed=2)[1], "n").tolist()
    assert training.settings == source.settings and training.fingerprint() != source.split(0.2)[0].fingerprint()
    with pytest.raises(SettingError, match="one side empty"):
        source.split(0.001)


def test_a_subset_names_the_original_records():
    subset = Numbers(9, bad=[7]).subset([4, 7])
    assert subset[0] == {"n": 4}
    with pytest.raises(DataError, match="record 7"):
        subset[1]
    with pytest.raises(SettingError, match="0 to 8"):
        Numbers(9).subset([9])


def test_a_mix_follows_its_weights_and_cycles_through_each_source():
    parts = [fl.data.Arrays({"n": np.arange(5)}), fl.data.Arrays({"n": np.arange(100, 195)})]
    seen = Counter(gather(fl.data.Mix(parts, [3, 1], batch_size=16), "n").tolist())
    assert [seen[n] for n in range(5)] == [15] * 5
    assert sorted(count for n, count in seen.items() if n >= 100) == [1] * 25
    with pytest.raises(SettingError, match="a weight"):
        fl.data.Mix(parts, [1])


def test_zipped_sources_stay_aligned_under_a_shuffle(tmp_path):
    images = digits(12)
    fl.data.write_lmdb(tmp_path / "x", images)
    fl.data.write_lmdb(tmp_path / "y", ({"image": 255 - each["image"]} for each in images))
    both = fl.data.Zip(
        fl.data.Lmdb(tmp_path / "x"), {"target": fl.data.Lmdb(tmp_path / "y")}, batch_size=5, shuffle=True
    )
    assert np.array_equal(gather(both, "target"), 255 - gather(both, "image"))
    assert plain(fl.data.Zip(images, {"n": (Numbers(12), "n")}))[3] == plain(images)[3] | {"n": 3}
    with pytest.raises(DataError, match="equal lengths"):
        fl.data.Zip(images, {"target": digits(11)})


def test_a_mix_inside_another_source_is_refused_since_it_would_lose_its_weights():
    mix = fl.data.Mix([digits(4), digits(8)], [9, 1])
    with pytest.raises(SettingError, match="lose its weights"):
        fl.data.Mix([mix, digits(4)])
    with pytest.raises(SettingError, match="lose its weights"):
        fl.data.Zip(mix, {"target": digits(12)})


def test_each_zipped_source_has_its_own_colour_order(tmp_path):
    fl.data.write_lmdb(tmp_path / "known", digits(4), color_order="bgr")
    known, stored = fl.data.Lmdb(tmp_path / "known"), gather(digits(4), "image")
    parser = fl.parsers.Image(color="bgr", field="other")
    assert np.array_equal(gather(fl.data.Zip(known, {"other": digits(4)}) | parser, "other"), stored)
    both = fl.data.Zip(digits(4), {"other": known}).subset(range(4))
    assert np.array_equal(gather(both | parser, "other"), stored[:, ::-1])


def test_classes_may_be_any_list_of_names(tmp_path):
    source = fl.data.Arrays({"image": np.zeros((2, 3, 3)), "label": [0, 1]}, classes=np.array([7, 9]))
    fl.data.write_lmdb(tmp_path / "db", fl.data.Mix([source, source]))
    assert fl.data.Lmdb(tmp_path / "db").classes == source.classes == ["7", "9"]
    with pytest.raises(SettingError, match="classes must be a list of names"):
        fl.data.Lmdb(tmp_path / "db", classes="cat,dog")


def test_rows_of_numbers_that_differ_in_length_are_named():
    with pytest.raises(SettingError, match="the field 'boxes'"):
        fl.data.Arrays({"boxes": [[1, 2], [3]]})


def test_a_class_folder_cannot_have_two_labels(tmp_path):
    with pytest.raises(SettingError, match="each folder once"):
        fl.data.Folder(photo_folder(tmp_path), classes=["cat", "cat", "dog"])
