import json

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.errors import DataError, ModelFileError, SettingError
from flowlayers.parsers import Image, prepare
from tests.stream.sources import digits, encoded, gather, photo_folder, scene


def copies(image, count=200, **fields):
    return fl.data.Records([{"image": image, **fields}] * count, batch_size=50)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from([1, 2, 3]), st.integers(1, 7), st.integers(1, 7), st.integers(0, 8), st.booleans())
def test_a_padded_crop_is_a_normalised_window_on_both_paths(channels, height, width, padding, mirror):
    source = digits(6, (channels, 7, 7), batch_size=6)
    mean, std = np.float32([10, 20, 30][:channels]), np.float32([2, 4, 8][:channels])
    parser = Image((height, width), crop="padded", padding=padding, mirror=mirror, mean=mean, std=std, scale=0.5)
    together = gather(source | parser, "image")
    assert np.array_equal(together, gather(fl.data.Records(source, batch_size=6) | parser, "image"))
    for record, out in zip(source, together, strict=True):
        padded = np.pad(record["image"], [(0, 0), (padding, padding), (padding, padding)])
        expected = (padded - mean[:, None, None]) * 0.5 / std[:, None, None]
        windows = np.lib.stride_tricks.sliding_window_view(expected, out.shape)[0]
        assert any((windows == each).all(axis=(2, 3, 4)).any() for each in [out, out[..., ::-1]][: 1 + mirror])


def test_random_crops_reach_every_place_and_half_are_mirrored():
    grid = np.arange(16, dtype=np.uint8).reshape(4, 4)
    out = gather(copies(grid, 400) | Image(2, crop="random", mirror=True), "image")[:, 0, 0]
    assert set(out.min(axis=1)) == set(grid[:3, :3].ravel())
    assert 160 < np.sum(out[:, 0] > out[:, 1]) < 240
    assert Image((1, 2), crop="center").apply(grid).tolist() == [[[5, 6]]]


def test_random_resized_boxes_have_the_asked_area_and_shape():
    ramps = np.indices((200, 200), np.float32)
    out = gather(copies(ramps) | Image(200, crop="random_resized", area=(0.1, 0.5), aspect=(1, 2)), "image")
    height, width = np.ptp(out, axis=(2, 3)).T + 1
    assert 0.095 < (height * width).min() / 200**2 < 0.12 and 0.48 < (height * width).max() / 200**2 < 0.51
    assert 0.98 < (width / height).min() < 1.05 and 1.9 < (width / height).max() < 2.03


def test_resizing_matches_pillow_and_antialiasing_averages():
    expected = np.asarray(scene(40, 60).resize((120, 80), PIL.Image.BILINEAR))[15:65, 35:85]
    out = Image(50, resize=80, crop="center").apply(encoded(scene(40, 60), "PNG"))
    np.testing.assert_allclose(out.transpose(1, 2, 0), expected, atol=1)
    stripes = np.tile(np.uint8([0, 240, 0]), (9, 3))
    assert (Image(3).apply(stripes) == 240).all() and (Image(3, antialias=True).apply(stripes) == 80).all()


def test_layouts_and_types():
    def first(**options):
        return next((digits(batch_size=4) | Image(**options)).epoch(0))["image"]

    assert first().transpose(0, 2, 3, 1).flags.c_contiguous and first().dtype == np.float32
    assert first(contiguous=True).flags.c_contiguous and first(dtype="uint8").dtype == np.uint8
    assert np.array_equal(first(contiguous=True, dtype="uint8"), first())


def test_colour_order_changes_only_where_it_is_known():
    red = np.uint8([255, 0, 0]).reshape(3, 1, 1)
    file = encoded(PIL.Image.new("RGB", (1, 1), "red"), "PNG")
    assert Image(color="bgr").apply(file).ravel().tolist() == [0, 0, 255]
    assert Image(color="bgr").apply(red).ravel().tolist() == [255, 0, 0]
    assert Image(color="bgr").apply(red, color_order="rgb").ravel().tolist() == [0, 0, 255]
    assert Image(color="grey").apply(red).ravel().tolist() == [76]
    assert Image(color="rgb").apply(red[0]).ravel().tolist() == [255] * 3


def test_a_mean_image_is_subtracted_before_the_crop_and_mirror(tmp_path):
    image = digits()[0]["image"]
    np.save(tmp_path / "mean.npy", image - 3.0)
    parser = Image(4, crop="random", mirror=True, mean_file=tmp_path / "mean.npy", scale=2)
    for source in (copies(image, 9), fl.data.Arrays({"image": [image] * 9}, batch_size=9)):
        assert (gather(source | parser, "image") == 6).all()
    with pytest.raises(DataError, match=r"mean image is \(3, 8, 6\)"):
        gather(digits(shape=(3, 9, 9)) | parser, "image")


def test_each_kind_of_jitter_changes_only_its_own_quality():
    image = np.uint8([[[120, 60]], [[100, 70]], [[80, 90]]])
    luma = np.array([0.299, 0.587, 0.114])
    brighter = gather(copies(image) | Image(brightness=0.5), "image")
    factors = brighter[:, 0, 0, 0] / 120
    assert 0.5 <= factors.min() < 0.55 and 1.45 < factors.max() <= 1.5
    np.testing.assert_allclose(brighter, factors[:, None, None, None] * image, atol=1)
    for name in ("contrast", "saturation", "hue"):
        out = gather(copies(image) | Image(**{name: 0.5}), "image")[:, :, 0]
        kept = (luma @ out - luma @ image[:, 0]).mean(axis=1) if name == "contrast" else luma @ out - luma @ image[:, 0]
        assert np.abs(kept).max() < 1 < 10 < np.ptp(out[:, 0, 0])


def test_cutout_zeroes_one_square():
    out = gather(copies(np.ones((3, 12, 12), np.uint8), 1000) | Image(cutout=4), "image")
    assert set((out == 0).sum(axis=(1, 2, 3)) / 3) == {4, 6, 8, 9, 12, 16}


@pytest.mark.parametrize("crop", [{"crop": "random_resized"}, {"crop": "padded"}, {"crop": "random", "resize": 24}])
def test_masks_and_targets_follow_their_image(crop):
    ids = np.random.default_rng(0).choice(np.uint8([1, 3, 7]), (4, 4)).repeat(12, 0).repeat(12, 1)
    palette = PIL.Image.fromarray(ids)
    palette.putpalette(np.random.default_rng(1).bytes(24))
    source = copies(ids * 30, 50, mask=encoded(palette, "PNG"), small=ids[::2, ::2], depth=ids * 30.0)
    batch = next((source | Image(20, mirror=True, masks=["mask", "small"], targets="depth", **crop)).epoch(0))
    assert (batch["mask"].shape, batch["mask"].dtype) == ((50, 20, 20), np.int64)
    assert set(np.unique(batch["mask"])) == {1, 3, 7} | ({255} if crop["crop"] == "padded" else set())
    np.testing.assert_allclose(batch["depth"], batch["image"], atol=1)
    assert np.mean(np.where(batch["mask"] == 255, 0, batch["mask"] * 30) == batch["image"][:, 0]) > 0.85
    assert np.mean(batch["small"] == batch["mask"]) > 0.9


def test_sixteen_bit_masks_keep_their_ids():
    mask = encoded(PIL.Image.fromarray(np.uint16([[2, 40_000]])), "PNG")
    assert gather(copies(np.zeros((1, 2)), 1, mask=mask) | Image(masks="mask"), "mask").tolist() == [[[2, 40_000]]]


def test_two_parsers_draw_independent_views():
    stream = digits(batch_size=20) | Image(3, crop="random", to="a") | Image(3, crop="random", to="b")
    batch = next(stream.epoch(0))
    assert set(batch) == {"a", "b", "label"} and not np.array_equal(batch["a"], batch["b"])
    assert not np.array_equal(batch["a"], next(stream.epoch(1))["a"])
    assert not np.array_equal(batch["a"], next(stream.reseeded(1).epoch(0))["a"])


def test_a_corrupt_file_is_named_or_replaced(tmp_path):
    (photo_folder(tmp_path) / "cat/2.jpg").write_bytes(encoded(scene())[:700])
    with pytest.raises(DataError, match=r"cat/2\.jpg: is a truncated JPEG"):
        gather(fl.data.Folder(tmp_path, batch_size=4) | Image(8), "image")
    for size in (1, 3):
        source = fl.data.Folder(tmp_path, batch_size=size, shuffle=True, max_bad_records=1)
        for batch in (source | Image(8) | fl.parsers.Label()).epoch(0):
            assert np.array_equal(batch["image"], [Image(8).apply(source[i]["image"]) for i in batch.records])
            assert batch["label"].tolist() == source.labels()[batch.records].tolist() and len(batch.records) == size


def test_images_that_do_not_fit_say_why(tmp_path):
    for stream, message in (
        (fl.data.Folder(photo_folder(tmp_path), batch_size=4) | Image(), "give Image a size="),
        (fl.data.Folder(tmp_path, batch_size=2, shuffle=True, max_bad_records=6) | Image(), "has shape"),
        (digits() | Image(9, crop="center"), "too small for a crop"),
        (digits(shape=(8, 8, 3)) | Image(), r"looks like \(H, W, C\)"),
        (digits() | Image(field="picture"), "has no field 'picture'"),
    ):
        with pytest.raises(DataError, match=message):
            gather(stream, "image")


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"crop": "random"},
        {"size": 4, "crop": "middle"},
        {"std": 0},
        {"dtype": "uint8", "mean": 3},
        {"hue": 1},
    ],
)
def test_bad_settings_are_refused_at_once(options):
    with pytest.raises(SettingError):
        Image(**options)


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        ({"crop": "random_resized", "mirror": True, "hue": 0.1}, {"crop": "center", "resize": 32}),
        ({"crop": "random", "resize": (30, 34), "cutout": 4}, {"crop": "center", "resize": (30, 34)}),
        ({"color": "bgr", "antialias": True}, {"color": "bgr", "antialias": True}),
    ],
)
def test_prepare_gives_what_an_evaluation_stream_gives(tmp_path, training, evaluation):
    source, normalise = fl.data.Folder(photo_folder(tmp_path)), {"mean": (1, 2, 3), "std": 7}
    description = json.loads(json.dumps((source | Image(28, **training, **normalise)).preprocessing()))
    prepared = prepare(description, [source.describe(i) for i in range(6)], {"image": (3, 28, 28)})
    assert np.array_equal(prepared["image"], gather(source | Image(28, **evaluation, **normalise), "image"))


def test_prepare_takes_raw_pixels_and_fits_photos_to_the_net(tmp_path):
    source = digits(shape=(8, 6))
    stream = source | Image(4, crop="center", mean=np.arange(48).reshape(8, 6), scale=1 / 256)
    description, raw = json.loads(json.dumps(stream.preprocessing())), gather(source, "image")
    assert np.array_equal(prepare(description, raw, (1, 4, 4))["image"], gather(stream, "image"))
    assert prepare(description, [encoded(scene())], (1, 4, 4))["image"].shape == (1, 1, 4, 4)
    with pytest.raises(DataError, match=r"none\.jpg: cannot be read"):
        prepare(description, [tmp_path / "none.jpg"], (1, 4, 4))
    with pytest.raises(ModelFileError, match="version 9"):
        prepare({"version": 9}, raw, (1, 4, 4))
