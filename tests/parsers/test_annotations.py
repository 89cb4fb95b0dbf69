"""Boxes, keypoints and masks stay on the pixels that they mark."""

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from flowlayers.parsers import Boxes, Image, Map, Views
from tests.parsers.test_image import copies
from tests.stream.sources import encoded, gather, scene

BLANK = np.zeros((3, 60, 80), np.uint8)
CROPS = [
    {"size": (50, 90)},
    {"size": 40, "crop": "center", "resize": 48},
    {"size": 30, "crop": "random"},
    {"size": (60, 80), "crop": "padded", "padding": 25},
    {"size": 64, "crop": "random_resized"},
]


@pytest.mark.parametrize("crop", CROPS, ids=lambda crop: crop.get("crop"))
def test_a_box_stays_around_its_pixels(crop):
    image = BLANK.copy()
    image[:, 10:34, 12:42] = 255
    stream = copies(image, 100, boxes=[[12, 10, 42, 34]]) | Image(**crop, mirror=True, boxes="boxes")
    for picture, boxes in zip(gather(stream, "image"), gather(stream, "boxes"), strict=True):
        assert boxes.shape == (1, 4) and boxes.dtype == np.float32
        y, x = np.nonzero(picture[0] > 60)
        if min(boxes[0, 2:] - boxes[0, :2]) >= 2:
            np.testing.assert_allclose(boxes[0], [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1.5)
        else:
            assert len(x) == 0 or min(np.ptp(x), np.ptp(y)) < 3


@pytest.mark.parametrize("policy", [{}, {"rand_augment": (3, 15)}, {"trivial_augment": True}], ids=str)
@pytest.mark.parametrize("crop", CROPS[1::3], ids=lambda crop: crop["crop"])
def test_keypoints_masks_and_boxes_move_as_a_target_does(crop, policy):
    """The target holds each pixel's own coordinates, and so says where each output pixel came from."""
    y, x = np.indices((60, 80)) + 0.5
    points = np.float32([[[30, 25, 2], [50, 35, 1], [41, 30, 0]]])
    mask = (abs(x - 40) < 10) & (abs(y - 30) < 6)
    source = copies(BLANK, 100, ramps=np.stack([x, y, x > 0]), points=points, mask=mask, boxes=[[30, 24, 50, 36]])
    fields = {"targets": "ramps", "keypoints": "points", "masks": "mask", "boxes": "boxes"}
    stream = source | Image(**crop, **policy, **fields, mirror=True, mirror_pairs=[])
    checked = 0
    for ramps, moved, mask, boxes in zip(*(gather(stream, name) for name in fields.values()), strict=True):
        assert set(np.unique(mask)) <= {0, 1, 255} and (ramps[2, mask == 255] < 0.99).all()
        inside, away = (np.hypot(ramps[0] - 40, ramps[1] - 30) * sign < limit for sign, limit in ((1, 4), (-1, -14)))
        assert (mask[inside & (ramps[2] > 0.999)] == 1).all() and (mask[away & (ramps[2] > 0.999)] == 0).all()
        down, across = np.nonzero((abs(ramps[0] - 40) < 9) & (abs(ramps[1] - 30) < 5) & (ramps[2] > 0.999))
        assert ((boxes[0, :2] <= np.c_[across, down] + 0.5) & (np.c_[across, down] + 0.5 <= boxes[0, 2:])).all()
        assert not moved[0, 2].any()
        for before, (across, down, visibility) in zip(points[0, :2], moved[0], strict=False):
            if visibility == 0:
                assert across == down == 0
                continue
            top, left = int(down - 0.5), int(across - 0.5)
            near = ramps[:, top : top + 2, left : left + 2]
            if min(across, down) > 2 and max(across, down) < len(mask) - 2 and near[2].min() > 0.999:
                rows, columns = down - 0.5 - top, across - 0.5 - left
                found = [1 - rows, rows] @ near[:2] @ [1 - columns, columns]
                np.testing.assert_allclose([*found, visibility], before, atol=0.2)
                checked += 1
    assert checked > 80


def test_the_image_is_warped_as_its_target_is():
    image = np.zeros((1, 40, 40), np.uint8)
    image[:, 12:24, 16:30] = 200
    stream = copies(image, 100, copy=image) | Image(trivial_augment=True, mirror=True, targets="copy")
    pairs = zip(gather(stream, "image"), gather(stream, "copy"), strict=True)
    warped = [(one, other) for one, other in pairs if (other != image).any() and (other != image[..., ::-1]).any()]
    assert len(warped) > 20 and all(np.abs(one - other).max() <= 1 for one, other in warped)


def test_a_mirror_swaps_left_and_right_and_a_crop_hides_keypoints():
    source = copies(BLANK, 50, pose=[[35, 30, 2], [25, 20, 1], [70, 30, 2]], plain=[[35, 30], [25, 20], [70, 30]])
    stream = source | Image(40, crop="center", mirror=True, keypoints=["pose", "plain"], mirror_pairs=[(1, 2)])
    assert {str(each.astype(int).tolist()) for each in gather(stream, "pose")} == {
        "[[15, 20, 2], [5, 10, 1], [0, 0, 0]]",
        "[[25, 20, 2], [0, 0, 0], [35, 10, 1]]",
    }
    assert {str(each.astype(int).tolist()) for each in gather(stream, "plain")} == {
        "[[15, 20], [5, 10], [50, 20]]",
        "[[25, 20], [-10, 20], [35, 10]]",
    }


def detections(**settings):
    boxes = [[[0, 0, 10, 10], [30, 20, 70, 30], [0, 0, 20.5, 60]], [], [[25, 15, 30, 20]]]
    records = [
        {"image": BLANK, "boxes": own, "labels": list(range(7, 7 + len(own))), "points": np.full((len(own), 1, 3), 30)}
        for own in boxes
    ]
    return fl.data.Records(records, **settings) | Image(40, crop="center", boxes="boxes", keypoints="points")


@pytest.mark.parametrize("batch_size", [1, 3])
def test_lost_boxes_keep_their_rows_until_boxes_drops_them(batch_size):
    stream = detections(batch_size=batch_size)
    assert gather(stream, "boxes")[0].tolist() == [[0, 0, 0, 0], [10, 10, 40, 20], [0, 0, 0.5, 40]]
    stream |= Boxes(["labels", "points"])
    assert [each.tolist() for each in gather(stream, "boxes")] == [[[10, 10, 40, 20]], [], [[5, 5, 10, 10]]]
    assert [each.tolist() for each in gather(stream, "labels")] == [[8], [], [7]]
    assert [each.shape for each in gather(stream, "points")] == [(1, 1, 3), (0, 1, 3), (1, 1, 3)]
    assert gather(stream, "boxes")[1].shape == (0, 4)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_padding_gives_plain_arrays(batch_size):
    stream = detections(batch_size=batch_size) | Boxes(["labels", "points"], min_size=0.5, pad_to=2)
    assert gather(stream, "labels").tolist() == [[8, 9], [-1, -1], [7, -1]]
    assert gather(stream, "labels").dtype == np.int64 and gather(stream, "boxes").dtype == np.float32
    assert gather(stream, "boxes")[2].tolist() == [[5, 5, 10, 10], [0, 0, 0, 0]]
    assert gather(stream, "points")[2].tolist() == [[[10, 20, 30]], [[0, 0, 0]]]
    with pytest.raises(DataError, match="has 2 boxes, which is more than pad_to=1"):
        gather(detections() | Boxes([], min_size=0.5, pad_to=1), "boxes")


def test_boxes_follow_images_of_several_sizes_and_each_view():
    records = [{"image": encoded(scene(20, 20 * n)), "boxes": [[0, 5, 10, 10]]} for n in (1, 2)]
    source = fl.data.Records(records, batch_size=2)
    square = Map(lambda image: image[..., :10], field="image")
    assert [each.tolist() for each in gather(source | Image(resize=10, boxes="boxes") | square, "boxes")] == [
        [[0, 2.5, 5, 5]]
    ] * 2
    (batch,) = (source | Views({"a": Image(40, boxes="boxes"), "b": Image(20, boxes="boxes")})).epoch(0)
    assert list(batch) == ["a", "a.boxes", "b", "b.boxes"]
    assert batch["a.boxes"][1].tolist() == [[0, 10, 10, 20]] and batch["b.boxes"][1].tolist() == [[0, 5, 5, 10]]


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"boxes": [[30, 30, 5, 5]]}, "not x, y, width, height"),
        ({"boxes": [[1, 2, 3]]}, r"has shape \(1, 3\), but boxes are \(n, 4\)"),
        ({"boxes": [[0, 0, np.nan, 1]]}, "not a finite number"),
        ({"boxes": [[0, 0, 1, 1], [2]]}, "not an array of coordinates"),
        ({"boxes": None}, "has no field 'boxes'"),
        ({"labels": [1, 2]}, "has 1 boxes, but 2 rows of 'labels'"),
        ({"labels": ["cat"]}, "pad_to= needs numbers"),
        ({"points": np.zeros((1, 51))}, "but keypoints are"),
        ({"points": np.zeros((1, 1, 3))}, "mirror_pairs names number 1"),
    ],
)
def test_bad_annotations_make_a_bad_record(fields, message):
    good = {"image": BLANK, "boxes": [[0, 0, 9, 9]], "labels": [1], "points": np.ones((1, 2, 3))}
    source = fl.data.Records([good, good | fields, good], batch_size=3)
    stream = source | Image(boxes="boxes", keypoints="points", mirror_pairs=[(0, 1)]) | Boxes("labels", pad_to=2)
    with pytest.raises(DataError, match=message):
        gather(stream, "boxes")
    assert gather(stream.with_settings(max_bad_records=1), "labels").tolist() == [[1, -1]] * 2


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Image(keypoints="pose", mirror=True), "needs mirror_pairs="),
        (lambda: Image(keypoints="pose", mirror_pairs=[(1, 2), (2, 3)]), "none twice"),
        (lambda: Image(keypoints="pose", mirror_pairs=[0, 2, 1]), "must be pairs"),
        (lambda: Image(boxes="a", masks="a"), "named twice"),
        (lambda: Boxes("boxes"), "go along with 'boxes'"),
        (lambda: Boxes(3), "names of fields"),
        (lambda: Boxes([], min_size=-1), "0 or more"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(SettingError, match=message):
        make()
