import json

import numpy as np
import PIL.Image
import pytest

import flowlayers as fl
from flowlayers.data.relabelling import relabelled
from flowlayers.errors import DataError
from tests.data.server import serving
from tests.stream.sources import encoded, plain, scene

PHOTO = encoded(scene(48, 64))


def document():
    return {
        "categories": [{"id": 18, "name": "dog"}, {"id": 90, "name": "brush"}, {"id": 2, "name": "person"}],
        "images": [{"id": number, "file_name": f"{number}.jpg", "width": 64, "height": 48} for number in (30, 10, 20)],
        "annotations": [
            {"image_id": 20, "category_id": 90, "bbox": [0, 0, 64, 48], "segmentation": [[0, 0, 1, 1, 2, 0]]},
            {"image_id": 30, "category_id": 2, "bbox": [1.5, 2, 10, 20], "keypoints": [3, 4, 2, 0, 0, 0]},
            {"image_id": 30, "category_id": 2, "bbox": [0, 0, 9, 9], "iscrowd": 1},
            {"image_id": "30", "category_id": 18.0, "bbox": ["5", 6, 7, 8], "iscrowd": 0},
        ],
    }


@pytest.fixture
def coco(tmp_path):
    def open_document(document, name="a.json", images=".", **settings):
        for folder in (tmp_path / images, (tmp_path / name).parent):
            folder.mkdir(parents=True, exist_ok=True)
        for number in (10, 20, 30):
            (tmp_path / images / f"{number}.jpg").write_bytes(PHOTO)
        (tmp_path / name).write_text(json.dumps(document), "utf-8-sig")
        return fl.data.Coco(tmp_path / name, **settings)

    return open_document


def test_each_image_has_its_objects_as_corners(coco):
    source = coco(document())
    assert source.classes == ["person", "dog", "brush"]
    assert [(each["image_id"], each["boxes"], each["labels"]) for each in plain(source)] == [
        (30, [[1.5, 2, 11.5, 22], [5, 6, 12, 14]], [0, 1]),
        (10, [], []),
        (20, [[0, 0, 64, 48]], [2]),
    ]
    assert (source[0]["image"], source[0]["keypoints"].tolist()) == (PHOTO, [[[3, 4, 2], [0, 0, 0]], [[0, 0, 0]] * 2])
    empty = [(source[1][name].shape, source[1][name].dtype) for name in ("boxes", "labels", "keypoints")]
    assert empty == [((0, 4), np.float32), ((0,), np.int64), ((0, 2, 3), np.float32)]
    source[0]["boxes"][:] = 0
    assert source[0]["boxes"].any()


def test_a_batch_holds_one_array_for_each_image_whatever_its_size(coco):
    stream = coco(document()) | fl.parsers.Image(8)
    assert [(batch["boxes"].shape, len(batch["boxes"][0])) for batch in stream.epoch(0)] == [
        ((1,), n) for n in (2, 0, 1)
    ]


def test_classes_choose_the_labels(coco):
    assert coco(document(), classes=["dog", "cat", "brush", "person"])[0]["labels"].tolist() == [3, 0]
    with pytest.raises(DataError, match="not in classes=: 'brush'"):
        coco(document(), classes=["dog", "person"])


def test_a_test_set_has_no_objects_and_no_keypoints(coco):
    source = coco({"images": document()["images"]})
    assert (list(source[0]), source[0]["boxes"].shape) == (["image", "image_id", "boxes", "labels"], (0, 4))
    assert list(map(len, source.split(0.3))) == [2, 1]


@pytest.mark.parametrize("images", ["val2017", "images/val2017", "images", "annotations"])
def test_the_images_are_found_in_the_usual_places(coco, tmp_path, images):
    source = coco(document(), "annotations/instances_val2017.json", images)
    assert (source[0]["image"], source.describe(0)) == (PHOTO, f"{tmp_path}/{images}/30.jpg")


def test_images_elsewhere_need_a_root_which_may_be_a_url(coco, tmp_path):
    with pytest.raises(DataError, match=r"do not exist, such as .*30.jpg; say where with root="):
        coco(document(), images="elsewhere")
    with serving(tmp_path) as server:
        remote = plain(fl.data.Coco(f"{server.url}/a.json", root=f"{server.url}/elsewhere"))
    assert remote == plain(fl.data.Coco(tmp_path / "a.json", root=tmp_path / "elsewhere"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [0, 0, -1, 5]}, "needs a bbox"),
        ({"bbox": [0, 0, float("nan"), 5]}, "needs a bbox"),
        ({"bbox": [0, 0, 5]}, "needs a bbox"),
        ({"keypoints": [1, 2]}, "needs keypoints"),
        ({"category_id": 3}, "category_id 3, which is not among"),
        ({"image_id": 99}, "annotates the image 99, but lists none"),
    ],
)
def test_a_bad_annotation_is_one_bad_record(coco, change, message):
    changed = document()
    changed["annotations"][0] |= change
    with pytest.raises(DataError, match=message):
        list(fl.Stream(coco(changed)).epoch(0))
    assert next(fl.Stream(coco(changed, max_bad_records=1, batch_size=3)).epoch(0))["image_id"][:2].tolist() == [30, 10]


def test_a_picture_that_is_not_as_it_was_annotated_is_a_bad_record(coco, tmp_path):
    source, exif = coco(document()), PIL.Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "30.jpg").write_bytes(encoded(scene(24, 32)))
    (tmp_path / "10.jpg").write_bytes(encoded(scene(48, 64), exif=exif))
    (tmp_path / "20.jpg").write_bytes(encoded(scene(64, 48), "PNG", exif=exif))
    with pytest.raises(DataError, match=r"is 32 wide and 24 high, but .* annotates it as 64 by 48"):
        source[0]
    with pytest.raises(DataError, match="is 48 wide and 64 high when upright"):
        source[1]
    assert len(source[2]["boxes"]) == 1


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ([{"image_id": 1}], "not in COCO's format"),
        (document() | {"images": []}, "holds no records"),
        (document() | {"images": {"1": {}}}, "'images' must be a list"),
        (document() | {"images": [{"id": 1}]}, r"images\[0\] needs a file_name"),
        (document() | {"images": document()["images"] * 2}, r"images\[0\] and images\[3\] have one id"),
        (document() | {"annotations": [None]}, r"annotations\[0\] needs a number or a name as its 'image_id'"),
        (document() | {"annotations": [{"image_id": 10, "caption": "A dog."}]}, "no annotation can be used"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(coco, changed, message):
    with pytest.raises(DataError, match=message):
        coco(changed)


def test_a_moved_box_changes_the_fingerprint(coco):
    moved = document()
    moved["annotations"][0]["bbox"][0] = 1
    assert coco(document()).fingerprint() == coco(document(), "b.json").fingerprint() != coco(moved).fingerprint()


def test_the_boxes_of_a_test_set_take_the_labels_of_the_training_classes(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"a")
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "owl"}, {"id": 2, "name": "ant"}],
        "annotations": [{"image_id": 1, "category_id": each, "bbox": [0, 0, 1, 1]} for each in (1, 2, 2)],
    }
    (tmp_path / "test.json").write_text(json.dumps(document))
    source = relabelled(fl.data.Coco(tmp_path / "test.json", batch_size=2), ["ant", "bee", "owl"])
    assert [labels.tolist() for labels in next(fl.Stream(source).epoch(0))["labels"]] == [[2, 0, 0], []]
