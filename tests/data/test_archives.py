"""Shards and tars on disk, and what all writers promise."""

import io
import os
import tarfile

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.data.tar_samples import split_names
from flowlayers.errors import DataError, SettingError
from tests.stream.sources import digits, encoded, gather, plain, scene

FORMATS = [(fl.data.write_lmdb, fl.data.Lmdb), (fl.data.write_shard, fl.data.Shard), (fl.data.write_tar, fl.data.Tar)]


def tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize(("write", "read"), FORMATS)
def test_records_and_classes_survive_writing(tmp_path, write, read):
    source = digits(9)
    source.classes = ["a", "b", "c", "é"]
    assert write(tmp_path / "out", source, color_order="bgr") == 9
    back = read(tmp_path / "out")
    assert (plain(back), back.classes, back.color_order) == (plain(source), source.classes, "bgr")
    assert np.array_equal(read(tmp_path / "out", color_order="rgb")[0]["image"], source[0]["image"][::-1])


@pytest.mark.parametrize(("write", "read"), FORMATS)
def test_an_interrupted_write_leaves_nothing_and_harms_nothing(tmp_path, write, read):
    def interrupted():
        yield from digits(5)
        assert not (tmp_path / "new").exists()
        raise KeyboardInterrupt

    write(tmp_path / "old", digits(3))
    before = sorted(tmp_path.rglob("*"))
    for name in ("new", "old"):
        with pytest.raises(KeyboardInterrupt):
            write(tmp_path / name, interrupted(), overwrite=True)
    with pytest.raises(SettingError, match="exists already"):
        write(tmp_path / "old", digits(4))
    with pytest.raises(DataError, match="no records"):
        write(tmp_path / "old", [], overwrite=True)
    assert (sorted(tmp_path.rglob("*")), plain(read(tmp_path / "old"))) == (before, plain(digits(3)))
    write(tmp_path / "old", digits(4), overwrite=True)
    assert len(read(tmp_path / "old")) == 4


def test_fields_that_a_datum_cannot_hold_are_refused_and_a_tar_keeps_them(tmp_path):
    record = {"image": encoded(scene()), "label": 3, "mask": encoded(scene(), "PNG"), "box": np.ones(4), "txt": "hé"}
    with pytest.raises(DataError, match="write a tar"):
        fl.data.write_lmdb(tmp_path / "db", [record])
    fl.data.write_tar(tmp_path / "tars", [record] * 5, shard_size=2)
    for path in ("tars", "tars/*.tar", "tars/{000000..000002}.tar", "tars/00000{0,1,2}.tar"):
        assert plain(fl.data.Tar(tmp_path / path)) == plain([record] * 5)


@pytest.mark.parametrize("cut", [1, 100, 160, 170, 180])
def test_a_torn_shard_is_reported_and_appending_loses_no_whole_record(tmp_path, cut):
    fl.data.write_shard(tmp_path, digits(4))
    torn = (tmp_path / "shard.dat").read_bytes()[:-cut]
    (tmp_path / "shard.dat").write_bytes(torn)
    with pytest.raises(DataError, match="torn after key '00000002'"):
        gather(fl.data.Shard(tmp_path), "label")
    assert gather(fl.data.Shard(tmp_path, max_bad_records=1), "label").tolist() == [0, 1, 2]
    fl.data.write_shard(tmp_path, digits(2), append=True)
    mended = fl.data.Shard(tmp_path)
    assert (plain(mended), mended.damage, mended.key(4)) == (plain(digits(4))[:3] + plain(digits(2)), (), "00000004")
    assert torn.endswith(next(tmp_path.glob("shard.dat.torn-*")).read_bytes())


def test_singas_own_shard(shared):
    source = fl.data.Shard(shared / "singa/fashion_shard", batch_size=64)
    assert gather(source | fl.parsers.Mnist(), "image").shape == (500, 1, 28, 28)
    assert source.labels()[:8].tolist() == [9, 2, 1, 1, 6, 1, 4, 6]


def test_members_may_be_scattered_and_oddly_named(tmp_path):
    members = {"./é 1.JPG": b"A", "b.v2.jpg": b"B", "._b.v2.jpg": b"x", "b.v2.seg.png": b"S", ".git/c.jpg": b"x"}
    members |= {"Thumbs.db": b"x", "b.v2.cls": b"\xef\xbb\xbf4\r\n", "é 1.cls": b"7", "é 1.json": b'{"a": 1}'}
    source = fl.data.Tar(tar(tmp_path / "a.tar", members))
    assert list(source) == [{"image": b"A", "label": 7, "json": {"a": 1}}, {"image": b"B", "seg": b"S", "label": 4}]


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ("1.jpg 1.seg.png 2.jpg 2.seg.png", "1 1 2 2"),
        ("cat.1.jpg cat.2.jpg dog.1.jpg dog.2.jpg", "cat.1 cat.2 dog.1 dog.2"),
        ("a.jpg a.cls a.b.jpg a.b.cls", "a a a.b a.b"),
        ("1.left.jpg 1.right.jpg 2.left.jpg 2.right.jpg", "1 1 2 2"),
        ("1.input.png 1.output.cls 2.input.png 2.output.cls", "1 1 2 2"),
        ("s.input.png s.output.cls", "s s"),
        ("s.left.png s.right.png s.output.cls", "s s s"),
        ("a.v2.input.png a.v2.output.cls a.v3.input.png a.v3.output.cls", "a.v2 a.v2 a.v3 a.v3"),
        ("1.jpg 1.fine.cls 1.coarse.cls 2.jpg 2.fine.cls 2.coarse.cls", "1 1 1 2 2 2"),
        ("1.input.png 1.input.cls 1.output.png 2.input.png 2.input.cls 2.output.png", "1 1 1 2 2 2"),
        (
            "1.left.jpg 1.left.cls 1.right.jpg 1.right.cls 2.left.jpg 2.left.cls",
            "1.left 1.left 1.right 1.right 2.left 2.left",
        ),
        ("1.in.png 1.out.png 2.in.png 2.out.png 2.extra.png 3.in.png", "1 1 2 2 2 3"),
        ("1.rgb.left.png 1.rgb.right.png 1.depth.png 2.rgb.left.png 2.rgb.right.png 2.depth.png", "1 1 1 2 2 2"),
        ("1.img.nii.gz 1.seg.nii.gz 2.img.nii.gz 2.seg.nii.gz", "1 1 2 2"),
        ("1.2d.png 1.3d.npy 2.2d.png 2.3d.npy", "1 1 2 2"),
        ("1.0.jpg 1.1.jpg 1.cls 2.0.jpg 2.1.jpg 2.cls", "1 1 1 2 2 2"),
        ("a.jpg a.jpg.cls b.jpg b.jpg.cls", "a a b b"),
        ("cat.jpg cat.1.jpg cat.2.jpg", "cat cat.1 cat.2"),
        ("cat.1.jpg cat.2.png", "cat.1 cat.2"),
        ("c.i1.jpg c.i2.jpg c.i3.jpg d.i1.jpg d.i2.jpg d.i3.jpg", "c.i1 c.i2 c.i3 d.i1 d.i2 d.i3"),
        ("a.cam0.jpg a.cam1.jpg a.cam2.jpg b.cam0.jpg b.cam1.jpg b.cam2.jpg", "a a a b b b"),
        ("cat.tom.jpg cat.max.jpg dog.max.jpg dog.rex.jpg", "cat.tom cat.max dog.max dog.rex"),
        ("x1.rf.ab.jpg x1.rf.ab.txt x1.rf.cd.jpg x1.rf.cd.txt", "x1.rf.ab x1.rf.ab x1.rf.cd x1.rf.cd"),
        ("v1.0/a.small.jpg v1.0/b.small.jpg", "v1.0/a.small v1.0/b.small"),
    ],
)
def test_names_with_several_dots(names, keys):
    assert [key for key, _ in split_names(names.split(), "auto").values()] == keys.split()


def test_a_shard_of_one_sample_is_read_as_the_others_are(tmp_path):
    for name, numbers in (("a.tar", [1]), ("b.tar", [2, 3]), ("c.tar", [4])):
        tar(tmp_path / name, {f"{n}.{side}.png": b"%d" % n for n in numbers for side in ("left", "right")})
    assert list(fl.data.Tar(tmp_path)) == [{"left": b"%d" % n, "right": b"%d" % n} for n in (1, 2, 3, 4)]


def test_a_label_may_be_named_after_its_image(tmp_path):
    assert fl.data.Tar(tar(tmp_path / "a.tar", {"a.jpg": b"A", "a.jpg.cls": b"3"}))[0] == {"image": b"A", "label": 3}


def test_a_guess_that_makes_one_huge_sample_is_told(tmp_path, caplog):
    path = tar(tmp_path / "a.tar", {"cat.txt": b"notes"} | {f"cat.{n}.jpg": b"A" for n in range(30)})
    assert (len(fl.data.Tar(path)), len(fl.data.Tar(path, key_ends="last_dot"))) == (1, 31)
    assert caplog.text.count("31 members as the one sample 'cat'") == 1


def test_compressed_shards_in_a_folder_are_not_passed_over_in_silence(tmp_path, caplog):
    tar(tmp_path / "a.tar.gz", {"1.cls": b"1"}, "w:gz")
    with pytest.raises(DataError, match=r"1 compressed archives such as a\.tar\.gz"):
        fl.data.Tar(tmp_path)
    tar(tmp_path / "a.tar", {"1.cls": b"1"})
    assert (len(fl.data.Tar(tmp_path)), caplog.text) == (1, "")
    tar(tmp_path / "b.tgz", {"2.cls": b"2"}, "w:gz")
    assert len(fl.data.Tar(tmp_path)) == 1 and "passed over 1 compressed archives such as b.tgz" in caplog.text


def test_bad_tars_are_named(tmp_path):
    members = {f"{n}.{suffix}": b"1" * 600 for n in range(3) for suffix in ("jpg", "txt")}
    for size, count, message in (
        (1536 * 5 + 700, 2, "inside the sample with key '2'"),
        (1536 * 4, 2, "after the member"),
    ):
        os.truncate(tar(tmp_path / "cut.tar", members), size)
        assert len(gather(fl.data.Tar(tmp_path / "cut.tar", max_bad_records=1), "txt")) == count
        with pytest.raises(DataError, match=message):
            gather(fl.data.Tar(tmp_path / "cut.tar"), "txt")
    with pytest.raises(DataError, match="compressed"):
        fl.data.Tar(tar(tmp_path / "a.tgz", members, "w:gz"))
    with pytest.raises(DataError, match="nothing matches"):
        fl.data.Tar(tmp_path / "b*.tar")
    np.save(pickled := io.BytesIO(), np.array([{}]), allow_pickle=True)
    with pytest.raises(DataError, match=r"key 'x'.*\.npy member"):
        fl.data.Tar(tar(tmp_path / "npy.tar", {"x.npy": pickled.getvalue()}))[0]


@pytest.mark.parametrize("fields", [["image"], ["x", "y"], ["left.eye"]])
def test_a_tar_of_records_without_labels_gives_their_fields_back(tmp_path, fields):
    records = [dict.fromkeys(fields, each["image"]) for each in digits(3)]
    fl.data.write_tar(tmp_path / "tars", records, shard_size=2)
    assert plain(fl.data.Tar(tmp_path / "tars")) == plain(records)


@pytest.mark.parametrize("write", [write for write, _ in FORMATS])
@pytest.mark.parametrize("record", [(np.zeros((2, 2)), 1), {}])
def test_what_is_no_record_is_not_written(tmp_path, write, record):
    with pytest.raises(DataError, match="record 1 must be a dict of one or more fields"):
        write(tmp_path / "out", [digits()[0], record])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("note", ['"classes": "ab", "color_order": null', '"classes": null, "color_order": "BGR"'])
def test_a_note_that_was_edited_badly_is_refused(tmp_path, note):
    fl.data.write_shard(tmp_path, digits(2))
    (tmp_path / "flowlayers.json").write_text(f'{{"version": 1, {note}}}')
    with pytest.raises(DataError, match=r"flowlayers\.json is damaged"):
        fl.data.Shard(tmp_path)


@pytest.mark.parametrize(("write", "read"), FORMATS)
def test_pillow_images_are_stored_channels_first(tmp_path, write, read):
    write(tmp_path / "out", fl.data.Records([(scene(), 1)]), color_order="bgr")
    assert np.array_equal(read(tmp_path / "out")[0]["image"], np.transpose(scene(), (2, 0, 1)))
