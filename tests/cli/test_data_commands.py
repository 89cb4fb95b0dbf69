import bz2
import gc
import gzip
import json
import lzma
import tempfile
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.cli.data_commands import inspect, pack
from flowlayers.data.detect import open_source
from flowlayers.errors import DataError, SettingError
from flowlayers.wire.binary import read_mean
from tests.data.archives import numbered, overwritten, saved, tar_bytes, zip_bytes
from tests.data.server import serving
from tests.stream.sources import digits, gather, photo_folder, plain


def run(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def photos(tmp_path):
    return photo_folder(tmp_path / "photos")


@pytest.mark.parametrize(
    ("name", "flags"), [("db", []), ("s", ["--format", "shard"]), ("a.tar", []), ("t", ["--shard-size", 4])]
)
def test_pack_keeps_files_labels_and_classes(tmp_path, photos, name, flags):
    assert "Wrote 6 records" in run(pack, photos, tmp_path / name, *flags).output
    packed = open_source([str(tmp_path / name)])
    assert (plain(packed), packed.classes) == (plain(fl.data.Folder(photos)), ["cat", "dog"])
    assert "cat: 3\n  1 dog: 3\nbad records: 0" in run(inspect, tmp_path / name).output


def test_pack_for_caffe_with_a_mean_file(tmp_path, photos):
    flags = "--resize", "12x10", "--encoding", "raw", "--color", "bgr", "--mean-file", tmp_path / "mean.binaryproto"
    run(pack, photos, tmp_path / "db", *flags)
    expected = gather(fl.data.Folder(photos) | fl.parsers.Image((12, 10), antialias=True), "image")
    assert np.array_equal(gather(fl.data.Lmdb(tmp_path / "db"), "image"), expected)
    np.testing.assert_allclose(read_mean(tmp_path / "mean.binaryproto"), expected.mean(0)[::-1], atol=1e-4)
    assert "image: uint8 3x12x10 (6)" in run(inspect, tmp_path / "db").output


def test_pack_resizes_shuffles_and_appends(tmp_path, photos):
    run(pack, photos, tmp_path / "s", "--format", "shard", "--resize", 20, "--shuffle")
    run(pack, photos, tmp_path / "s", "--append", "--resize", "20x28", "--encoding", "png")
    found = json.loads(run(inspect, tmp_path / "s", "--json").output)
    assert (found["format"], found["records"], found["fields"]["image"]["png 20x28"]) == ("Shard", 12, 6)
    assert all(kind.split()[1].startswith("20x") for kind in found["fields"]["image"])
    labels = fl.data.Shard(tmp_path / "s").labels().tolist()
    assert labels[:6] != labels[6:] == sorted(labels[:6])


def test_raw_records_pass_through_unchanged(tmp_path):
    fl.data.write_shard(tmp_path / "s", digits())
    run(pack, tmp_path / "s", tmp_path / "db")
    assert plain(fl.data.Lmdb(tmp_path / "db")) == plain(digits())


def test_bad_records_stop_a_pack_or_are_left_out(tmp_path, photos):
    (photos / "dog/3.jpg").write_bytes(b"<html>")
    result = run(inspect, photos)
    assert result.exit_code == 1 and "bad records: 1\n" in result.output and "dog/3.jpg: is not a JPEG" in result.output
    with pytest.raises(DataError, match=r"dog/3\.jpg"):
        run(pack, photos, tmp_path / "db")
    with pytest.raises(DataError, match="a mean needs one size"):
        run(pack, photos, tmp_path / "db", "--max-bad-records", 1, "--mean-file", tmp_path / "mean")
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]
    assert "Wrote 5 records" in run(pack, photos, tmp_path / "db", "--max-bad-records", 1).output
    with pytest.raises(SettingError, match="exists already"):
        run(pack, photos, tmp_path / "db")


def test_a_bad_first_record_does_not_hide_the_colour_order(tmp_path, photos):
    (photos / "cat/0.jpg").write_bytes(b"")
    run(pack, photos, tmp_path / "db", "--max-bad-records", 1, "--encoding", "raw", "--color", "bgr")
    packed = fl.data.Lmdb(tmp_path / "db")
    assert np.array_equal(packed[0]["image"], fl.parsers.Image().apply((photos / "cat/2.jpg").read_bytes()))


def files_of(folder, top=""):
    """In another order than a folder is listed in."""
    paths = sorted(folder.rglob("*.jpg"), reverse=True)
    return {top + str(path.relative_to(folder)): path.read_bytes() for path in paths}


ARCHIVES = {
    "a.tar": tar_bytes,
    "a.tar.gz": lambda files: gzip.compress(tar_bytes(files)),
    "a.TBZ2": lambda files: bz2.compress(tar_bytes(files)),
    "a.tar.xz": lambda files: lzma.compress(tar_bytes(files)),
    "download": lambda files: gzip.compress(tar_bytes(files)),
    "gzipped.tar": lambda files: gzip.compress(tar_bytes(files)),
    "plain.tar.gz": tar_bytes,
    "a.zip": zip_bytes,
    "windows.zip": lambda files: zip_bytes({name.replace("/", "\\"): data for name, data in files.items()}),
}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("name", ARCHIVES)
def test_archived_class_folders_pack_as_the_folders_do(tmp_path, photos, scratch, name):
    files = files_of(photos, "pets/") | {"__MACOSX/pets/cat/._0.jpg": b"x", "pets/README.md": b"Pets"}
    run(pack, saved(tmp_path / name, ARCHIVES[name](files)), tmp_path / "db")
    packed = fl.data.Lmdb(tmp_path / "db")
    assert (plain(packed), packed.classes) == (plain(fl.data.Folder(photos)), ["cat", "dog"])
    assert "cat: 3\n  1 dog: 3\nbad records: 0" in run(inspect, tmp_path / name).output
    gc.collect()
    assert not list(scratch.iterdir())


def test_samples_pack_from_a_folder_of_mixed_archives_and_from_a_url(tmp_path):
    (folder := tmp_path / "downloads").mkdir()
    saved(folder / "a.tar", tar_bytes(numbered([0, 1])))
    saved(folder / "b.tar.gz", gzip.compress(tar_bytes(numbered([2]))) + gzip.compress(tar_bytes(numbered([3]))))
    saved(folder / "c.zip", zip_bytes(numbered([4])))
    with serving(folder) as server:
        for sources in ([folder], [folder / "*"], [f"{server.url}/{path.name}" for path in sorted(folder.iterdir())]):
            run(pack, *sources, tmp_path / "all.tar", "--overwrite")
            assert fl.data.Tar(tmp_path / "all.tar").labels().tolist() == [0, 1, 2, 3, 4]


def test_class_names_that_a_zip_does_not_mark_as_utf8(tmp_path):
    data = zip_bytes({"cafXX/1.jpg": b"A", "tea/1.jpg": b"B"}).replace(b"XX", "é".encode())
    assert open_source([str(saved(tmp_path / "a.zip", data))]).classes == ["café", "tea"]


def test_bad_archives_are_named_and_nothing_is_written(tmp_path, photos):
    files = files_of(photos)
    zipped, gzipped = zip_bytes(files, zipfile.ZIP_STORED), gzip.compress(tar_bytes(files))
    for name, data, message in (
        ("cut.tar.gz", gzipped[:-20], "truncated or damaged"),
        ("cut.zip", zipped[:-40], "truncated or damaged"),
        ("joined.zip", zipped * 2, "several zip files were joined"),
        ("rotten.zip", overwritten(zipped, 300, b"rot"), "Bad CRC-32 for file 'dog/5.jpg'"),
        ("locked.zip", overwritten(zipped, zipped.index(b"PK\1\2") + 8, b"\1"), "encrypted"),
        ("text.tar.gz", gzip.compress(b"text" * 999), "not a tar file"),
        ("page.zip", b"<html>Sign in</html>", "not a tar file.*<html>"),
        ("a.tar.zst", b"\x28\xb5\x2f\xfd" + bytes(99), "zstd"),
    ):
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            run(pack, saved(tmp_path / name, data), tmp_path / "db")
    assert not (tmp_path / "db").exists()
    assert "Wrote 5 records" in run(pack, tmp_path / "rotten.zip", tmp_path / "db", "--max-bad-records", 1).output


def test_a_member_of_a_zip_that_is_over_the_limit_is_not_unpacked(tmp_path, scratch):
    path = saved(tmp_path / "a.zip", zip_bytes({"1.bin": bytes(1 << 20), "2.bin": b"B"}))
    source = open_source([str(path)], max_record_bytes=1000)
    assert (source[1], [file.stat().st_size for file in scratch.glob("*/*")]) == ({"bin": b"B"}, [1])
    with pytest.raises(DataError, match="over max_record_bytes"):
        source[0]


def test_a_missing_label_is_not_packed_as_label_0(tmp_path, photos):
    image = (photos / "cat/0.jpg").read_bytes()
    path = saved(tmp_path / "a.tar", tar_bytes({"1.jpg": image, "2.jpg": image, "2.cls": b"5"}))
    with pytest.raises(DataError, match=r"key '1'.*has no label"):
        run(pack, path, tmp_path / "db")
    assert "Wrote 2 records" in run(pack, path, tmp_path / "b.tar").output


def test_the_parts_of_a_data_set_are_not_packed_as_one(tmp_path, photos):
    path = saved(tmp_path / "a.zip", zip_bytes(files_of(photos, "train/") | files_of(photos, "val/")))
    with pytest.raises(DataError, match="the parts train, val, and packing them as one"):
        run(pack, path, tmp_path / "db")
