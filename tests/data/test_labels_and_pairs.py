"""Each image gets its own label and its own mask, however the folders are laid out."""

import shutil
import sys

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.data.relabelling import relabelled
from flowlayers.errors import DataError
from flowlayers.tools.inspect import inspect
from flowlayers.tools.tasks.held_out import open_test_data
from tests.data.test_sources import touch
from tests.stream.sources import encoded, gather, scene


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "val"),
        ("Training", "Testing"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("trainset", "dev"),
    ],
)
def test_parts_are_not_classes_and_agree_on_labels(tmp_path, train, test):
    touch(tmp_path, f"{train}/ant/1.png", f"{train}/bee/2.png", f"{test}/bee/3.png", "figures/chart.png")
    with pytest.raises(DataError, match=f"holds {train}/ and {test}/.*train_test"):
        fl.data.Folder(tmp_path)
    first, second = fl.data.train_test(tmp_path, shuffle=True)
    assert (first.labels().tolist(), second.labels().tolist(), second.classes) == ([0, 1], [1], ["ant", "bee"])
    assert first.settings.shuffle and not second.settings.shuffle
    assert len(fl.data.Folder(tmp_path, classes=[train, test, "figures"])) == 4


@pytest.mark.parametrize("names", [("bus", "train"), ("invalid", "valid"), ("test_tube", "train_station"), ("train",)])
def test_a_class_may_be_named_like_a_part(tmp_path, names):
    touch(tmp_path, *(f"{name}/1.png" for name in names))
    assert fl.data.Folder(tmp_path).classes == list(names)


def test_a_lone_part_is_not_one_class(tmp_path):
    touch(tmp_path, "train/ant/1.png", "train/bee/2.png")
    with pytest.raises(DataError, match="holds train/"):
        fl.data.Folder(tmp_path)


def test_the_test_part_is_the_first_with_labels_and_has_no_class_of_its_own(tmp_path):
    touch(tmp_path, "train/ant/1.png", "val/ant/2.png", "test/3.png")
    assert fl.data.train_test(tmp_path)[1].key(0) == "ant/2.png"
    touch(tmp_path, "val/bee/4.png")
    with pytest.raises(DataError, match="bee is not one of the classes"):
        fl.data.train_test(tmp_path)


def test_lists_and_lmdbs_agree_on_labels_too(tmp_path):
    for name in ("ant/1.png", "bee/2.png"):
        (tmp_path / "lists" / name).parent.mkdir(parents=True)
        (tmp_path / "lists" / name).write_bytes(encoded(scene(), "PNG"))
    (tmp_path / "lists/train.csv").write_text("ant/1.png,ant\nbee/2.png,bee\n")
    (tmp_path / "lists/test.csv").write_text("bee/2.png,bee\n")
    for part in ("train", "test"):
        fl.data.write_lmdb(tmp_path / "packed" / part, fl.data.Folder(tmp_path / f"lists/{part}.csv"))
    for layout in ("lists", "packed"):
        test = fl.data.train_test(tmp_path / layout)[1]
        assert gather(test | fl.parsers.Label(), "label").tolist() == test.labels().tolist() == [1]


def test_relabelling_goes_by_name_for_numbers_and_rows(caplog):
    numbers = fl.data.Arrays({"label": [0, 1, -1]}, classes=["c", "x"])
    moved = relabelled(numbers, ["a", "b", "c"]).with_settings(batch_size=2)
    assert (gather(moved, "label").tolist(), moved.classes) == ([2, 3, -1], ["a", "b", "c", "x"])
    assert "the training set lacks, which get new labels: 'x'" in caplog.text
    rows = fl.data.Arrays({"label": [[1, 0], [1, 1]]}, classes=["c", "a"])
    assert gather(relabelled(rows, ["a", "b", "c"]), "label").tolist() == [[0, 0, 1], [1, 0, 1]]
    assert relabelled(numbers, ["p", "q"]) is numbers and "shares no class name" in caplog.text


@pytest.mark.parametrize("names", [range(11), range(1, 4), ["01", "02", "10"]])
def test_numbered_folders_keep_their_order_and_the_user_is_told_how_to_get_the_numbers(tmp_path, caplog, names):
    touch(tmp_path, *(f"{name}/a.png" for name in names))
    last = max(map(int, names))
    assert fl.data.Folder(tmp_path).classes == sorted(map(str, names))
    assert f"classes=range({last + 1})" in caplog.text
    caplog.clear()
    source = fl.data.Folder(tmp_path, classes=range(last + 1))
    assert all(int(source.key(index).split("/")[0]) == label for index, label in enumerate(source.labels()))
    assert not caplog.text


def test_nothing_is_said_of_folders_whose_labels_are_their_numbers(tmp_path, caplog):
    touch(tmp_path, *(f"{number:02}/a.png" for number in range(12)))
    assert fl.data.Folder(tmp_path).labels().tolist() == list(range(12)) and not caplog.text


def test_pictures_that_are_passed_over_are_counted_and_named(tmp_path, caplog, monkeypatch):
    touch(tmp_path, "a/1.png", "a/2.CR2", "a/3.heic", "a/notes.txt", "a/LICENSE", "b/4.jxl")
    for name in ("a/5", "a/6.jpg?width=9"):
        (tmp_path / name).write_bytes(encoded(scene()))
    source = fl.data.Folder(tmp_path)
    assert len(source) == 2 and inspect(source).passed_over == ["a/2.CR2", "a/5", "a/6.jpg?width=9", "b/4.jxl"]
    assert "4 picture(s) are passed over" in caplog.text and "'b/4.jxl'" in caplog.text
    with pytest.raises(DataError, match=r"no images that can be read, but '4\.jxl'"):
        fl.data.Folder(tmp_path / "b")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert len(fl.data.Folder(tmp_path)) == 1 and "HEIC needs the `images` extra" in caplog.text


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{n}.jpg", "{n}_mask.png"),
        ("img_{n}.jpg", "seg_{n:03}.png"),
        ("{n}_training.tif", "{n}_manual1.gif"),
        ("{word}.jpg", "{word}_gt.png"),
        ("{word}.jpg", "{word}mask.png"),
        ("{n}_{word}_0.{n}.jpg", "{n}.png"),
        ("{kind}/{word}.jpg", "{word}.png"),
        ("{kind}/img_{word}.jpg", "{kind}/mask_{word}_v2.png"),
    ],
)
def test_zipped_folders_pair_by_name(tmp_path, caplog, image, mask):
    values = [
        {"n": 1, "word": "ab", "kind": "y"},
        {"n": 10, "word": "abC", "kind": "x"},
        {"n": 2, "word": "b", "kind": "x"},
    ]
    pairs = {(f"images/{image}".format(**each), f"masks/{mask}".format(**each)) for each in values}
    touch(tmp_path, *(name for pair in pairs for name in pair))
    both = fl.data.Zip(fl.data.Folder(tmp_path / "images"), {"mask": fl.data.Folder(tmp_path / "masks")})
    assert {(record["image"].decode(), record["mask"].decode()) for record in both} == pairs and not caplog.text


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ((1, 3, 4), r"nothing goes with .*images/2.png, nor with .*masks/4.png"),
        ((1, 3), r"has 3 .*with .*images/2.png"),
    ],
)
def test_a_file_with_no_partner_is_named(tmp_path, masks, message):
    touch(tmp_path, "images/1.png", "images/2.png", "images/3.png", *(f"masks/{number}.png" for number in masks))
    with pytest.raises(DataError, match=message):
        fl.data.Zip(fl.data.Folder(tmp_path / "images"), {"mask": fl.data.Folder(tmp_path / "masks")})


def test_an_order_that_may_be_meant_is_kept_with_a_warning(tmp_path, caplog):
    touch(tmp_path, "x/0.png", "x/1.png", "y/horse.png", "y/zebra.png")
    (tmp_path / "list.txt").write_text("x/1.png\nx/0.png\n")
    folder, backwards = fl.data.Folder(tmp_path / "x"), fl.data.Folder(tmp_path / "list.txt")
    for other, first, said in (
        (backwards, b"x/1.png", "x/0.png has its name"),
        (folder.subset([1, 0]), b"x/1.png", "x/0.png has its name"),
        (fl.data.Folder(tmp_path / "y"), b"y/horse.png", "their names do not match"),
    ):
        caplog.clear()
        assert fl.data.Zip(folder, {"other": other})[0]["other"] == first and said in caplog.text


def test_packed_sources_are_checked_by_the_names_that_they_were_packed_from(tmp_path, caplog):
    for kind, name in (("images", "{}.png"), ("masks", "{}_mask.png")):
        (tmp_path / kind).mkdir()
        for number in (1, 2, 10):
            (tmp_path / kind / name.format(number)).write_bytes(encoded(scene(), "PNG"))
        fl.data.write_lmdb(tmp_path / f"{kind}_lmdb", fl.data.Folder(tmp_path / kind))
    images = fl.data.Lmdb(tmp_path / "images_lmdb")
    fl.data.Zip(images, {"same": images, "row": fl.data.Arrays({"image": np.arange(3)})})
    assert not caplog.text
    fl.data.Zip(images, {"mask": fl.data.Lmdb(tmp_path / "masks_lmdb")})
    assert "1_mask.png' has its name" in caplog.text


@pytest.mark.parametrize("parts", [("trainval", "test"), ("train", "holdout"), ("TrainImages", "TestImages")])
def test_parts_have_further_names(tmp_path, parts):
    touch(tmp_path, *(f"{part}/{name}/1.png" for part in parts for name in ("ant", "bee")))
    with pytest.raises(DataError, match="parts of a data set"):
        fl.data.Folder(tmp_path)
    assert fl.data.train_test(tmp_path)[0].classes == ["ant", "bee"]


def test_among_many_classes_the_names_of_parts_are_classes_too(tmp_path, caplog):
    words = ["book", "drink", "help", "test", "train"]
    touch(tmp_path / "signs", *(f"{word}/1.png" for word in words))
    archive = shutil.make_archive(tmp_path / "signs", "tar", tmp_path / "signs")
    assert fl.data.Folder(tmp_path / "signs").classes == fl.data.Tar(archive).classes == words
    assert open_test_data(str(tmp_path / "signs")).classes == words and not caplog.text
    touch(tmp_path / "signs", "train/ant/1.png")
    with pytest.raises(DataError, match="parts of a data set"):
        fl.data.Folder(tmp_path / "signs")


@pytest.mark.parametrize(("outer", "beside"), [("pets", ()), ("train", ("unlabelled/1.png",))])
def test_a_folder_round_the_classes_is_told_of(tmp_path, caplog, outer, beside):
    touch(tmp_path, f"{outer}/ant/1.png", f"{outer}/bee/1.png", *beside)
    assert outer in fl.data.Folder(tmp_path).classes
    assert f"{outer} is taken for one class, though it holds the folders 'ant', 'bee'" in caplog.text


def test_two_folders_of_which_half_pair_are_refused(tmp_path):
    touch(tmp_path, "images/a.png", "images/b.png", "masks/b.png", "masks/c.png")
    with pytest.raises(DataError, match=r"nothing goes with .*images/a.png"):
        fl.data.Zip(fl.data.Folder(tmp_path / "images"), {"mask": fl.data.Folder(tmp_path / "masks")})
