"""Class folders in a tar give what they give on disk."""

import pytest

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from flowlayers.tools.pack import pack
from tests.data.archives import overwritten, saved, tar_bytes
from tests.stream.sources import encoded, gather, scene


def tar_of(path, names, **options):
    """Each member holds its own name."""
    return fl.data.Tar(saved(path / "a.tar", tar_bytes({name: name.encode() for name in names.split()})), **options)


def named(source):
    return [(record["image"].decode(), source.classes[record["label"]]) for record in source]


@pytest.mark.parametrize("top", ["", "./", "pets/", "/home/me/pets/", "../data/v1.0/"])
def test_the_folders_give_the_labels(tmp_path, caplog, top):
    names = [top + name for name in ("dog/2.jpg", "cat/1.JPG", "dog/old/3.png", "cat/cat.4.jpg")]
    source = tar_of(tmp_path, " ".join([*names, top + "cat/._1.JPG", top + ".DS_Store"]), batch_size=3)
    assert (source.classes, caplog.text) == (["cat", "dog"], "")
    assert named(source) == list(zip(names, ["dog", "cat", "dog", "cat"], strict=True))
    assert source.labels().tolist() == gather(source | fl.parsers.Label(), "label").tolist() == [1, 0, 1, 0]


def test_every_image_is_a_record_and_other_members_are_counted(tmp_path, caplog):
    source = tar_of(tmp_path, "LICENSE.txt README a/1.jpg a/1.png a/2.jpg b/1.jpg b/2.jpg b/3.jpg b/3.xml")
    assert [name for name, _ in named(source)] == ["a/1.jpg", "a/1.png", "a/2.jpg", "b/1.jpg", "b/2.jpg", "b/3.jpg"]
    assert "3 members that are no images and are passed over, such as LICENSE.txt" in caplog.text


@pytest.mark.parametrize(
    ("names", "fields"),
    [
        ("photos/1.jpg photos/2.jpg", ["image"]),
        ("train/1.jpg val/2.jpg", ["image"]),
        ("1.jpg 2.jpg 3.jpg a/4.jpg b/5.jpg", ["image"]),
        ("a/1.jpg a/1.json b/2.jpg b/2.json", ["image", "json"]),
        ("a/1.jpg a/1.png b/2.jpg b/2.png", ["image", "png"]),
    ],
)
def test_other_folders_are_no_classes(tmp_path, names, fields):
    path = saved(tmp_path / "a.tar", tar_bytes(dict.fromkeys(names.split(), b"1")))
    assert fl.data.Tar(path).classes is None
    assert all(list(record) == fields for record in fl.data.Tar(path))


def test_label_members_come_before_folders(tmp_path):
    members = {"a/1.jpg": b"A", "a/1.cls": b"7", "b/2.jpg": b"B", "b/3.jpg": b"C"}
    source = fl.data.Tar(saved(tmp_path / "a.tar", tar_bytes(members)))
    assert (source.classes, [record.get("label") for record in source]) == (None, [7, None, None])


def test_labels_agree_over_tars_and_with_stated_classes(tmp_path):
    for name in ("dog", "cat"):
        saved(tmp_path / f"{name[::-1]}.tar", tar_bytes({f"pets/{name}/1.jpg": b"A"}))
    assert fl.data.Tar(tmp_path).labels().tolist() == [1, 0]
    assert fl.data.Tar(tmp_path / "god.tar", classes=["bird", "cat", "dog"]).labels().tolist() == [2]
    with pytest.raises(DataError, match="class folder 'dog' is not one of the classes"):
        fl.data.Tar(tmp_path, classes=["cat"])
    with pytest.raises(SettingError, match="each folder once"):
        fl.data.Tar(tmp_path, classes=["cat", "dog", "cat"])


def test_parts_are_no_classes(tmp_path, caplog):
    names = "d/train/ant/1.jpg d/train/bee/2.jpg d/val/bee/3.jpg d/test/4.jpg"
    held_out = tar_of(tmp_path, names, key_filter=lambda key: key.startswith(b"d/val/"))
    assert (held_out.classes, held_out.labels().tolist(), caplog.text) == (["ant", "bee"], [1], "")
    assert [record.get("label") for record in tar_of(tmp_path, names)] == [0, 1, 1, None]
    assert "the parts test, train, val, which are read as one" in caplog.text


def test_parts_may_have_longer_names(tmp_path):
    assert tar_of(tmp_path, "seg_train/sea/1.jpg seg_train/street/2.jpg seg_test/sea/3.jpg").classes == [
        "sea",
        "street",
    ]


def test_an_image_beside_the_class_folders_has_no_label(tmp_path):
    with pytest.raises(DataError, match=r"key 'cover'.*no field 'label'"):
        gather(tar_of(tmp_path, "cover.jpg p/a/1.jpg p/b/2.jpg p/b/3.jpg") | fl.parsers.Label(), "label")


def test_numbered_folders_are_told_and_can_be_ordered(tmp_path, caplog):
    names = " ".join(f"{number}/a.png" for number in range(11))
    assert tar_of(tmp_path, names, classes=range(11)).labels().tolist() == list(range(11)) and caplog.text == ""
    assert tar_of(tmp_path, "01/a.png 07/a.png", classes=range(8)).labels().tolist() == [1, 7]
    assert tar_of(tmp_path, names).classes[:3] == ["0", "1", "10"] and "in the order of their names" in caplog.text


def test_damage_costs_only_the_images_that_it_touches(tmp_path):
    data = tar_bytes({f"{name}/{number}.jpg": b"A" * 512 for name in "ab" for number in range(3)})
    source = fl.data.Tar(saved(tmp_path / "a.tar", overwritten(data, 1800, bytes(700))))
    assert (source.labels().tolist(), len(source.damage)) == ([0, 1, 1, 1], 1)
    assert "inside the image 'a/1.jpg'" in source.damage[0]


def test_packing_an_archive_without_labels_says_that_they_become_zero(tmp_path, caplog):
    for name in ("cat", "dog"):  # the class is only in each tar's own name
        saved(tmp_path / f"{name}.tar", tar_bytes({"1.png": encoded(scene(), "PNG")}))
    source = fl.data.Tar(tmp_path)
    pack(source, tmp_path / "both.tar")
    assert not caplog.text
    pack(source, tmp_path / "lmdb")
    assert "every record gets label 0" in caplog.text


def test_a_split_holds_the_records_that_it_would_with_no_labels(tmp_path):
    """The first release gave such a tar no labels, and its positions in a split must still open."""
    source = tar_of(tmp_path, " ".join(f"{'ab'[number % 2]}/{number}.jpg" for number in range(20)))
    assert named(source.split(0.2)[1]) == named(source.split(0.2, stratified=False)[1])
