import json

import numpy as np
import pytest
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.cli.data import inspect, pack
from flowlayers.data.detect import open_source
from flowlayers.errors import DataError, SettingError
from flowlayers.wire.means import read_mean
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
