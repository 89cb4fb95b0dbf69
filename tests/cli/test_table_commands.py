"""The commands recognise tables and COCO's JSON, and find a table's columns by their names and types."""

import json

import pytest
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.data.detect import open_source
from flowlayers.errors import DataError
from flowlayers.tools.finetune.splits import open_splits
from flowlayers.tools.tasks.held_out import open_test_data
from flowlayers.tools.tasks.layout import Layout
from tests.data.tables import class_label, write_table
from tests.stream.sources import photo_folder, plain


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def photos(tmp_path):
    return fl.data.Folder(photo_folder(tmp_path / "photos"))


def hugging_face(path, records, names=("cat", "dog")):
    columns = {"img": [{"bytes": each["image"], "path": None} for each in records]}
    columns["animal"] = [names.index(("cat", "dog")[each["label"]]) for each in records]
    return write_table(path, columns, {"img": {"_type": "Image"}, "animal": class_label(*names)})


@pytest.mark.parametrize("given", ["t/0.parquet t/1.parquet", "t", "t/*.parquet", "t/*.jsonl", "t/*.csv", "all.json"])
def test_a_table_packs_to_the_records_of_its_photos(photos, tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    for part in range(2):
        own = photos.subset(range(3 * part, 3 * part + 3))
        hugging_face(tmp_path / f"t/{part}.parquet", list(own))
        columns = {"class": [own.classes[label] for label in own.labels()], "file_name": list(map(own.key, range(3)))}
        write_table(tmp_path / f"t/{part}.jsonl", columns), write_table(tmp_path / f"t/{part}.csv", columns)
    (tmp_path / "all.json").write_bytes(b"".join((tmp_path / f"t/{part}.jsonl").read_bytes() for part in range(2)))
    found = json.loads(run("inspect", *given.split(), "--json", "--root", "photos"))
    assert (found["format"], found["classes"]) == ("Table", {"0 cat": 3, "1 dog": 3})
    run("pack", *given.split(), "out", "--root", "photos")
    assert (plain(fl.data.Lmdb("out")), fl.data.Lmdb("out").classes) == (plain(photos), ["cat", "dog"])
    run("pack", *given.split(), "other", "--root", "photos", "--classes", "dog,cat")
    assert fl.data.Lmdb("other").labels().tolist() == [1, 1, 1, 0, 0, 0]


def test_columns_that_are_not_clear_are_named(tmp_path, caplog):
    with pytest.raises(DataError, match="which of the columns 'left', 'right' holds the images"):
        open_source([write_table(tmp_path / "a.parquet", {"left": [b"a"], "right": [b"b"], "label": [1]}).as_posix()])
    features = {"fine": class_label("a"), "coarse": class_label("b")}
    path = write_table(tmp_path / "b.parquet", {"image_id": [4], "jpg": [b"a"], "fine": [0], "coarse": [0]}, features)
    assert open_source([str(path)])[0] == {"image": b"a", "image_id": 4, "fine": 0, "coarse": 0}
    assert "without labels, as it is not clear which of 'fine', 'coarse'" in caplog.text


def finetune_parts(path, folds):
    splits = open_splits(str(path), Layout(), None, folds, 0, None)
    return splits.train, splits.test


def test_the_parts_of_a_hugging_face_data_set_stay_apart(photos, tmp_path):
    folder, records = tmp_path / "set [1]", list(photos)
    hugging_face(folder / "data/train-00000-of-00002.parquet", records[:2])
    hugging_face(folder / "data/train-00001-of-00002.parquet", records[2:4])
    hugging_face(folder / "data/validation-00000-of-00001.parquet", records[4:], ("dog", "cat"))
    write_table(
        folder / "data/test-00000-of-00001.parquet", {"img": [b"a"], "label": [-1]}, {"label": class_label("a")}
    )
    for train, test in (fl.data.train_test(folder), finetune_parts(folder, 5)):
        assert (plain(train), plain(test)) == (plain(photos)[:4], plain(photos)[4:])
    assert open_test_data(str(folder)).classes == ["dog", "cat"]
    with pytest.raises(DataError, match=r"parts of a data set; give one, such as .*train-0\*.parquet"):
        fl.data.Table(folder / "data")


def test_a_part_with_labels_of_any_kind_is_preferred(photos, tmp_path):
    for part, labels in {"train": [0.25], "val": [0.5], "test": [None]}.items():
        write_table(tmp_path / f"{part}.jsonl", {"image": [photos.describe(0)], "label": labels})
    assert [part[0]["label"] for part in fl.data.train_test(tmp_path)] == [0.25, 0.5]


def test_finetune_takes_folds_of_one_table(photos, tmp_path):
    train, test = finetune_parts(hugging_face(tmp_path / "all.parquet", list(photos)), 3)
    assert (len(train), test.labels().tolist(), train.classes) == (4, [0, 1], ["cat", "dog"])


def test_a_parquet_file_beside_class_folders_changes_nothing(photos, tmp_path):
    hugging_face(tmp_path / "photos/index.parquet", list(photos)[:1])
    assert plain(open_source([str(tmp_path / "photos")])) == plain(photos)


def test_coco_is_inspected_and_packs_to_a_tar(photos, tmp_path):
    images = [{"id": index, "file_name": photos.key(index)} for index in range(2)]
    annotations = [{"image_id": 1, "category_id": 5, "bbox": [1, 2, 3, 4]}]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 5, "name": "ear"}]}
    (path := tmp_path / "photos/a.json").write_text(json.dumps(document, indent=0))
    assert "format: Coco" in run("inspect", path)
    run("pack", path, tmp_path / "a.tar")
    assert plain(fl.data.Tar(tmp_path / "a.tar")) == plain(fl.data.Coco(path))
