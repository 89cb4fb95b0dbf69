import io

import numpy as np
import PIL.Image
import pytest

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from flowlayers.report.sample_sheet import GAP, SIDE

RED, BLUE = (200, 30, 10), (0, 60, 250)


def halves(count, **more):
    PIL.Image.fromarray(np.array([[RED, BLUE]] * 2, np.uint8)).save(file := io.BytesIO(), "png")
    return fl.data.Arrays({"image": [file.getvalue()] * count, "label": [0] * count}, batch_size=5, **more)


@pytest.fixture
def drawn(tmp_path):
    def draw(stream):
        fl.report.sheet(stream, tmp_path / "sheet.png")
        return np.asarray(PIL.Image.open(tmp_path / "sheet.png"))

    return draw


def test_it_shows_48_samples_as_augmented_in_their_true_colours(drawn):
    stream = halves(70) | fl.parsers.Image(mirror=True, color="bgr", mean=(10, 20, 90), std=(5, 6, 7))
    sheet, (first, *_) = drawn(stream), stream.epoch(0)
    assert (sheet == RED).all(2).sum() == (sheet == BLUE).all(2).sum() == 48 * SIDE * SIDE // 2
    mirrored = [bool(image[0, 0, 0] > 0) for image in first["image"]]
    assert len(set(mirrored)) == 2
    assert [tuple(sheet[GAP, GAP + k * (SIDE + GAP)]) == BLUE for k in range(5)] == mirrored


def test_the_caption_is_the_class_name_wherever_the_label_went(drawn):
    def caption(name, to="label"):
        return drawn(halves(1, classes=[name]) | fl.parsers.Image() | fl.parsers.Label(to=to))[GAP + SIDE :].tobytes()

    assert caption("cafe") == caption("café") == caption("cafe", to="target")
    assert len({caption("cafe"), caption("cat"), caption("猫\n" * 200)}) == 3


def test_a_mask_stands_beside_its_image(drawn):
    source = fl.data.Arrays({"image": np.full((1, 1, 4, 4), 99, np.uint8), "mask": np.arange(16).reshape(1, 4, 4) % 3})
    sheet = drawn(source | fl.parsers.Image(masks="mask"))
    assert (sheet[GAP : GAP + SIDE, GAP : GAP + SIDE] == 99).all()
    assert len(np.unique(sheet[GAP : GAP + SIDE, -GAP - SIDE : -GAP].reshape(-1, 3), axis=0)) == 3


def test_bad_input_is_named(drawn, tmp_path):
    with pytest.raises(DataError, match=r"is parsers\.Image missing"):
        drawn(halves(1) | fl.parsers.Label())
    with pytest.raises(SettingError, match="expects a stream"):
        drawn(halves(1))
    with pytest.raises(SettingError, match=r"must end in \.png"):
        fl.report.sheet(halves(1) | fl.parsers.Image(), tmp_path / "sheet.jpg")
