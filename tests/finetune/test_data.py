"""Which task and which parts follow from data as people keep it."""

import json

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import Error
from flowlayers.tools.finetune import build
from tests.finetune.sets import (
    NAMES,
    PALETTE,
    TINY,
    class_folders,
    invoke,
    listed,
    mask_pairs,
    picture,
    save,
    scene,
    write_rows,
)


def built(data, **settings):
    return build(str(data), **{"backbone": str(TINY), "size": 32, "frozen_stages": 4} | settings)


def targets_of(stream, field="label"):
    return np.concatenate([batch[field] for batch in stream.epoch(0)])


def sizes(job):
    return [None if stream is None else len(stream.source) for stream in (job.train, job.validation, job.test)]


@pytest.mark.parametrize(
    ("header", "labels", "settings", "kind", "names", "first"),
    [
        (["label"], [["b"], ["a"]], {}, "classification", ["a", "b"], 1),
        (["label"], [[2], [1]], {}, "classification", ["0", "1", "2"], 2),
        (["label"], [[1], [0]], {"classes": "no,yes"}, "classification", ["no", "yes"], 1),
        (["cat", "dog"], [[0, 1], [1, 0]], {}, "classification", ["cat", "dog"], 1),
        (["cat", "dog"], [[0, 1], [1, 1]], {}, "multilabel", ["cat", "dog"], [0, 1]),
        (["cat", "dog"], [[-1, 1], [1, 1]], {}, "multilabel", ["cat", "dog"], [0, 1]),
        (["cat", "dog"], [[-1, 1], [1, 0]], {}, "multilabel", ["cat", "dog"], [-1, 1]),
        (["tags"], [["b;a"], [""]], {}, "multilabel", ["a", "b"], [1, 1]),
        (["tags"], [["b a"], ["b"]], {"classes": "a,b"}, "multilabel", ["a", "b"], [1, 1]),
        (["label"], [["b"], ["a"]], {"task": "multilabel"}, "multilabel", ["a", "b"], [0, 1]),
        (["label"], [[1], [-1]], {"classes": "-1,1"}, "classification", ["-1", "1"], 1),
        (["label"], [[20], [10]], {"classes": (10, 20, 30)}, "classification", ["10", "20", "30"], 1),
        (["cat", "dog"], [[False, True], [True, True]], {}, "multilabel", ["cat", "dog"], [0, 1]),
        (["Unnamed: 0", "patient_id", "age"], [[0, 7, 31.5], [1, 9, 57]], {}, "regression", ["age"], [31.5]),
        (["masked"], [["yes"], ["no"]], {}, "classification", ["no", "yes"], 1),
        (["mask", "hat"], [[0, 1], [1, 1]], {}, "multilabel", ["mask", "hat"], [0, 1]),
        (["row", "col"], [[0.5, 2], [1, 3]], {}, "regression", ["row", "col"], [0.5, 2]),
        (["name"], [["q"], ["p"]], {}, "classification", ["p", "q"], 1),
        (["person_id"], [["q"], ["p"]], {}, "classification", ["p", "q"], 1),
        (["age"], [[31], [57]], {}, "regression", ["age"], [31]),
        (["count"], [[0], [1]], {"task": "regression"}, "regression", ["count"], [0]),
        (["x", "y"], [[0.5, 2], [1, 3]], {}, "regression", ["x", "y"], [0.5, 2]),
        (["kind", "mass", "note"], [["b", 0.5, "p"], ["a", 2, "q"]], {"label": "mass"}, "regression", ["mass"], [0.5]),
        (
            ["kind", "mass", "note"],
            [["b", 0.5, "p"], ["a", 2, "q"]],
            {"label": "kind"},
            "classification",
            ["a", "b"],
            1,
        ),
    ],
)
def test_the_task_follows_from_the_labels(header, labels, settings, kind, names, first, tmp_path):
    job = built(listed(tmp_path, header, labels * 3), fold=None, **settings)
    assert (job.setup.splits.targets.kind, job.train.classes) == (kind, names)
    assert targets_of(job.train.with_settings(shuffle=False))[0].tolist() == first


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMasses\r\n\r\nfile;mass\r\na.png;0,5\r\na.png;1,25\r\n",
        "id,where,mass\n1,a.png,0.5\n2,a.png,1.25",
        "image_id,mass\na,0.5\na,1.25\n",
        "a.png,0.5\na.png,1.25\n",
    ],
)
def test_a_csv_may_be_saved_in_any_usual_way(text, tmp_path):
    save(tmp_path / "a.png", picture(0))
    (tmp_path / "set.csv").write_text(text, newline="")
    assert built(tmp_path / "set.csv", fold=None).setup.splits.labels.tolist() == [[0.5], [1.25]]


def test_labels_that_are_numbers_with_units_get_a_warning(tmp_path, caplog):
    built(listed(tmp_path, ["price"], [[f"${k}.98"] for k in range(25)]))
    assert "nearly every record has a class of its own, such as '$0.98'" in caplog.text


def test_folders_named_by_numbers_can_be_a_regression(tmp_path):
    for part, ages in {"train": (9, 10, 41), "test": (41, 50)}.items():
        for age in ages:
            save(tmp_path / part / str(age) / "a.png", picture(age))
    assert targets_of(built(tmp_path, task="regression").test).tolist() == [[41], [50]]


def test_a_test_table_may_order_its_columns_in_another_way(tmp_path, caplog):
    save(tmp_path / "a.png", picture(0))
    write_rows(tmp_path / "train.csv", [["file", "p", "q"], ["a.png", 0.5, 7], ["a.png", 1.5, 9]])
    write_rows(tmp_path / "test.csv", [["Q", "file", "p "], [8, "a.png", 2.5]])
    assert targets_of(built(tmp_path).test).tolist() == [[2.5, 8]] and "WARNING" not in caplog.text
    write_rows(tmp_path / "test.csv", [["file", "r", "s"], ["a.png", 2.5, 8]])
    assert targets_of(built(tmp_path).test).tolist() == [[2.5, 8]] and "the same, in this order" in caplog.text
    write_rows(tmp_path / "test.csv", [["file", "q", "r"], ["a.png", 8, 2.5]])
    with pytest.raises(Error, match="has the numbers 'q', 'r', but the model's are 'p', 'q'"):
        built(tmp_path)


@pytest.mark.parametrize("pack", ["{}.lmdb", "{}.tar", "{}-000.tar", "folders"])
def test_three_parts_serve_to_train_to_stop_and_to_test(pack, tmp_path):
    for part, count in {"train": 12, "val": 6, "test": 2}.items():
        class_folders(tmp_path / "folders" / part, count)
        if pack != "folders":
            (tmp_path / "packed").mkdir(exist_ok=True)
            invoke("pack", tmp_path / "folders" / part, tmp_path / "packed" / pack.format(part))
    job = built(tmp_path / ("folders" if pack == "folders" else "packed"))
    assert (sizes(job), job.train.classes, sorted(targets_of(job.test))) == ([12, 6, 2], NAMES, [0, 1])
    assert job.early_stopping and not job.evaluate_at["test"]


def test_one_lmdb_of_raw_images_is_dealt_into_folds(tmp_path):
    fl.data.write_lmdb(tmp_path / "db", [{"image": picture(k)[..., 0], "label": k % 2} for k in range(10)])
    job = built(tmp_path / "db", size="auto")
    assert (sizes(job), next(job.test.epoch(0))["image"].shape) == ([8, None, 2], (2, 3, 96, 96))


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_column_may_name_the_parts(suffix, tmp_path):
    rows = [["a", "train"], ["b", "Train"], ["b", "validation"], ["a", "train"], ["b", "test"]]
    path = listed(tmp_path, ["kind", "split"], rows)
    if suffix == "jsonl":
        path.unlink()
        lines = (json.dumps({"file": f"{k}.png", "kind": kind, "split": part}) for k, (kind, part) in enumerate(rows))
        (tmp_path / "all.jsonl").write_text("\n".join(lines))
    job = built(tmp_path)
    assert (sizes(job), targets_of(job.test).tolist()) == ([3, 1, 1], [1])


def test_a_share_of_each_class_is_held_out_for_early_stopping_and_no_record_serves_twice(tmp_path):
    job = built(class_folders(tmp_path, 75), validation=0.2)
    keys = [{each.source.key(k) for k in range(len(each.source))} for each in (job.train, job.validation, job.test)]
    assert (sizes(job), len(set.union(*keys))) == ([48, 12, 15], 75)
    assert np.bincount(targets_of(job.validation)).tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("images", "masks", "settings", "parts"),
    [
        ("images", "masks", {}, [""]),
        ("JPEGImages", "SegmentationClass", {}, [""]),
        ("{}/img", "{}/gt", {}, ["train", "val"]),
        ("images/{}", "annotations/{}", {}, ["training", "validation"]),
        ("train", "train_masks", {}, [""]),
        ("day", "day-truth", {"masks": "day-truth"}, [""]),
        ("", "truth", {"masks": "truth"}, [""]),
        ("", "../elsewhere", {"masks": "elsewhere"}, [""]),
    ],
)
def test_masks_are_found_in_the_usual_layouts(images, masks, settings, parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in parts:
        mask_pairs(tmp_path / "data" / images.format(part), tmp_path / "data" / masks.format(part), 5)
    job = built("data", **settings)
    assert (job.train.classes, sizes(job)) == (["0", "2", "3"], [5, None, 5] if len(parts) > 1 else [4, None, 1])
    assert set(np.unique(targets_of(job.test, "mask"))) == {-1, 0, 1, 2}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "tar"])
def test_masks_may_be_a_column_or_a_field(suffix, tmp_path):
    mask_pairs(tmp_path / "a", tmp_path / "b", 5)
    rows = [{"image": f"a/{k}.png", "mask": f"b/{k}.png"} for k in range(5)]
    write_rows(tmp_path / "set.csv", [rows[0].keys(), *(row.values() for row in rows)])
    (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    invoke("pack", tmp_path / "set.csv", tmp_path / "set.tar")
    assert built(tmp_path / f"set.{suffix}", classes="sky,leaf,rose").train.classes == ["sky", "leaf", "rose"]


@pytest.mark.parametrize(
    ("options", "settings", "names", "labels"),
    [
        ({"change": lambda mask: (mask == 3) * np.uint8(255)}, {}, ["0", "255"], [0, 0, 1, 0]),
        ({"change": lambda mask: mask == 3}, {}, ["0", "1"], [0, 0, 1, 0]),
        ({"change": lambda mask: (mask == 3) * np.uint8(255), "suffix": "jpg"}, {}, ["0", "255"], [0, 0, 1, 0]),
        ({"change": lambda mask: np.dstack([mask] * 3)}, {}, ["0", "2", "3"], [0, 1, 2, -1]),
        ({"change": lambda mask: mask * np.uint16(200)}, {"ignore": 51000}, ["0", "400", "600"], [0, 1, 2, -1]),
        ({}, {"ignore": 0}, ["2", "3", "255"], [-1, 0, 1, 2]),
        ({}, {"ignore": None}, ["0", "2", "3", "255"], [0, 1, 2, 3]),
    ],
)
def test_the_values_of_masks_become_labels(options, settings, names, labels, tmp_path):
    mask_pairs(tmp_path / "images", tmp_path / "masks", 1, **options)
    job = built(tmp_path, fold=None, size=(36, 40), augment=None, mirror=False, **settings)
    table = dict(zip((0, 2, 3, 255), labels, strict=True))
    assert job.train.classes == names
    np.testing.assert_array_equal(targets_of(job.train, "mask")[0], np.vectorize(table.get)(scene(0)[1]))


@pytest.mark.parametrize(
    ("names", "change"),
    [
        (["labels", "photos"], lambda pixels: pixels),
        (["labels", "photos"], lambda pixels: pixels.sum(2, np.uint8)),
        (["invoices", "labels", "photos"], lambda pixels: pixels[..., 0] > 25),
    ],
)
def test_classes_may_be_named_like_images_and_masks(names, change, tmp_path):
    for name in names:
        for number in range(3):
            save(tmp_path / name / f"{name if len(names) > 2 else ''}{number}.png", change(picture(number)))
    assert built(tmp_path).train.classes == names


def test_further_folders_may_lie_beside_images_and_masks(tmp_path, caplog):
    mask_pairs(tmp_path / "images", tmp_path / "masks", 5)
    save(tmp_path / "previews/0.png", picture(0))
    assert built(tmp_path).train.classes == ["0", "2", "3"] and "'previews' is not read" in caplog.text


def test_masks_that_look_like_photos_get_a_warning_and_are_read_on_request(tmp_path, caplog):
    mask_pairs(
        tmp_path / "images", tmp_path / "masks", 5, change=lambda mask: picture(0, size=mask.shape).sum(2, np.uint8)
    )
    assert built(tmp_path).train.classes == ["images", "masks"] and "give task='segmentation'" in caplog.text
    assert built(tmp_path, task="segmentation").setup.splits.targets.kind == "segmentation"


def test_masks_of_several_classes_in_jpeg_get_a_warning(tmp_path, caplog):
    mask_pairs(tmp_path / "images", tmp_path / "masks", 5, change=lambda mask: mask % 5, suffix="jpg")
    built(tmp_path)
    assert "its masks are JPEG files" in caplog.text


def _own_palettes(folder):
    mask_pairs(folder / "images", folder / "masks", 3, palette=PALETTE)
    save(folder / "masks/2.png", scene(2)[1], PALETTE[:6] + PALETTE[9:12] + PALETTE[6:9] + PALETTE[12:])


def _numbers_as_names(folder):
    save(folder / "a.png", picture(0))
    write_rows(folder / "set.csv", [["a.png", -1], ["a.png", 1]])


def _unpaired(folder):
    mask_pairs(folder / "images", folder / "masks", 5)
    (folder / "masks/3.png").unlink()


def _colored(folder):
    mask_pairs(folder / "images", folder / "masks", 2, change=lambda mask: np.dstack([mask, 0 * mask, mask]))


def _new_class(folder):
    class_folders(folder / "train", 2)
    class_folders(folder / "test", 3)


@pytest.mark.parametrize(
    ("write", "settings", "message"),
    [
        (_unpaired, {}, "nothing goes with .*3.png"),
        (_colored, {}, "has colours"),
        (_own_palettes, {}, r"2.png.* has the colour \(200, 0, 0\) for the value 2, but the first mask does not"),
        (_numbers_as_names, {"classes": "-1,1"}, "2 classes are numbered from 0, but a label is -1"),
        (
            lambda folder: listed(folder, ["a", "b"], [[1, 1], [1, ""]]),
            {},
            "line 3: expected 2 numbers, but 'b' has none",
        ),
        (lambda folder: listed(folder, ["a", "b"], [[1, 2], [3, "#REF!"], [5, 6]]), {}, "line 3: expected 2 numbers"),
        (_new_class, {}, "classes that the training set lacks: 'red'"),
        (class_folders, {"task": "segmentation"}, "found no masks"),
        (class_folders, {"task": "regression"}, "needs numbers, but the labels are names"),
        (class_folders, {"epocs": 3}, "no setting 'epocs'; did you mean 'epochs'"),
        (class_folders, {"ema": 2}, "ema must be from 0 to 1"),
        (class_folders, {"class_weights": [1, 2]}, "one weight for each of 3 classes"),
        (lambda folder: listed(folder, ["a", "b", "split"], [["x", 1, "train"]]), {}, "which of the columns 'a', 'b'"),
        (lambda folder: listed(folder, ["a", "split"], [[1, "train"], [2, "spare"]]), {}, "line 3: its 'split' is not"),
        (lambda folder: listed(folder, ["a"], [[0.5], [2]] * 3), {"mixup": 1}, "go with classes"),
        (lambda folder: listed(folder, ["a"], [[0.5], [2]] * 3), {"smoothing": 0.1}, "and not with regression"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(write, settings, message, tmp_path):
    write(tmp_path)
    with pytest.raises(Error, match=message):
        built(tmp_path, **settings)
