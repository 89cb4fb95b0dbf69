"""RandAugment, TrivialAugment, random erasing, MixUp, CutMix and views."""

import json
import math
from collections import Counter

import numpy as np
import PIL.Image
import pytest
from PIL import ImageEnhance, ImageOps

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from flowlayers.parsers import Array, Boxes, Image, Label, MixUp, Views, decoding, libjpeg, policies, prepare
from flowlayers.parsers.mixup import symmetric_beta
from flowlayers.stream.counter_rng import uniform
from tests.parsers.test_image import copies
from tests.stream.sources import digits, encoded, gather, scene

RAND, TRIVIAL = policies.rand_augment(1, 9), policies.TRIVIAL_AUGMENT
PICTURES = {"rgb": scene().point(lambda level: 30 + level * 3 // 4), "grey": scene().convert("L")}
GRAIN = PIL.Image.fromarray(np.random.default_rng(0).integers(60, 200, (48, 64, 3), np.uint8))
ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "saturation": ImageEnhance.Color,
    "contrast": ImageEnhance.Contrast,
    "sharpness": ImageEnhance.Sharpness,
}


def pixels_of(picture):
    return np.atleast_3d(picture)


def applied(name, magnitude, picture, policy=TRIVIAL):
    """The result of the draws that choose this operation, with this signed magnitude."""
    draws = [
        (policies.OPERATIONS.index(name) + 0.5) / 14,
        0.75 if magnitude >= 0 else 0.25,
        (abs(magnitude) + 0.5) / 31,
    ]
    return policy.apply(pixels_of(picture), draws)[0].astype(int)


@pytest.mark.parametrize("picture", [*PICTURES.values(), GRAIN], ids=[*PICTURES, "grain"])
@pytest.mark.parametrize("magnitude", [-30, -10, 0, 5, 30])
def test_the_colour_operations_match_pillow(picture, magnitude):
    exact = {
        "identity": picture,
        "posterize": ImageOps.posterize(picture, 8 - abs(magnitude) // 5),
        "solarize": ImageOps.solarize(picture, 255 - 8.5 * abs(magnitude)),
        "equalize": ImageOps.equalize(picture),
    }
    close = {name: kind(picture).enhance(1 + 0.033 * magnitude) for name, kind in ENHANCERS.items()}
    for name, expected in (exact | close | {"autocontrast": ImageOps.autocontrast(picture)}).items():
        difference = np.abs(applied(name, magnitude, picture) - pixels_of(expected)).max()
        assert difference <= (name not in exact), name  # The others round at different steps.


@pytest.mark.parametrize("picture", PICTURES.values(), ids=PICTURES)
@pytest.mark.parametrize(
    "policy, magnitude, shear, shifts, degrees",
    [(RAND, 9, 0.09, (8, 6), 9), (RAND, -9, -0.09, (-8, -6), -9), (TRIVIAL, 20, 0.66, (21, 21), 90)],
)
def test_the_warps_match_pillow(picture, policy, magnitude, shear, shifts, degrees):
    def warps(image):
        backwards = {
            "shear_x": (1, shear, 0, 0, 1, 0),
            "shear_y": (1, 0, 0, shear, 1, 0),
            "translate_x": (1, 0, -shifts[0], 0, 1, 0),
            "translate_y": (1, 0, 0, 0, 1, -shifts[1]),
        }
        for name, matrix in backwards.items():
            yield name, image.transform(image.size, PIL.Image.AFFINE, matrix, PIL.Image.BILINEAR)
        yield "rotate", image.rotate(degrees, PIL.Image.BILINEAR)

    inner = ImageOps.expand(PIL.Image.new("L", (62, 46), 255), 1)  # The two treat the outermost pixels differently.
    for (name, expected), (_, covered) in zip(warps(picture), warps(inner), strict=True):
        found = applied(name, magnitude, picture, policy)
        assert np.abs(found - pixels_of(expected))[np.asarray(covered) > 0].max() <= 1, name
        assert (found == 0).all(2).any(), name


def test_a_flat_picture_is_neither_stretched_nor_equalized():
    flat = PIL.Image.new("RGB", (30, 30), (7, 80, 200))
    assert all(np.array_equal(applied(name, 9, flat), flat) for name in ("autocontrast", "equalize"))


@pytest.mark.parametrize("settings, count", [({"rand_augment": (3, 12)}, 3), ({"trivial_augment": True}, 1)])
def test_a_policy_draws_every_operation_equally_often(settings, count, monkeypatch):
    calls = []
    for method in ("matrix", "recolor"):
        real = getattr(policies.Policy, method)
        monkeypatch.setattr(policies.Policy, method, lambda *given, real=real: calls.append(given[1:3]) or real(*given))
    gather(copies(np.zeros((8, 8), np.uint8), 2100 // count) | Image(**settings), "image")
    names, magnitudes = Counter(name for name, _ in calls), {round(strength * 30) for _, strength in calls}
    assert len(calls) == 2100 and len(names) == 14 and 110 < min(names.values()) <= max(names.values()) < 190
    assert magnitudes == ({-12, 12} if count == 3 else set(range(-30, 31)))


def test_a_policy_comes_after_the_crop_and_before_the_colour_order_and_normalisation():
    source, crop = copies(encoded(scene()), 50), {"size": 32, "crop": "padded", "mirror": True}
    plain, augmented = (gather(source | Image(**crop, trivial_augment=each), "image") for each in (False, True))
    assert 0 < (plain == augmented).all((1, 2, 3)).sum() < 20  # The crop and the mirror keep their draws.
    other = gather(source | Image(**crop, trivial_augment=True, color="bgr", mean=100, std=4), "image")
    assert np.array_equal(other, (augmented[:, ::-1] - 100) / 4)


def test_erasing_blanks_one_box_of_the_asked_area():
    out = gather(copies(np.full((3, 60, 80), 9, np.uint8), 400) | Image(mean=1, erase=0.25), "image")
    erased = [image[0] == 0 for image in out if not image.all()]
    assert 75 < len(erased) < 125 and set(np.unique(out)) == {0, 8} and (out == out[:, :1]).all()
    heights, widths = (np.array([box.any(axis).sum() for box in erased]) for axis in (1, 0))
    assert np.array_equal(heights * widths, np.sum(erased, (1, 2)))
    assert 0.018 < (heights * widths).min() / 4800 < 0.04 and 0.3 < (heights * widths).max() / 4800 < 0.34
    assert 0.27 < (heights / widths).min() < 0.4 and 2.6 < (heights / widths).max() < 3.6


@pytest.mark.parametrize("dtype, mean, std", [("float32", 0, 1), ("uint8", 127.5, 73.9)])
def test_erasing_with_noise(dtype, mean, std):
    source, settings = copies(np.full((3, 40, 40), 99, np.uint8), 50), {"erase": 1, "erase_area": (0.2, 0.3)}
    is_erased = gather(source | Image(**settings), "image") == 0
    out = gather(source | Image(**settings, erase_noise=True, dtype=dtype), "image")
    assert (out[~is_erased] == 99).all()
    assert abs(out[is_erased].mean() - mean) < 0.02 * std and abs(out[is_erased].std() - std) < 0.02 * std


@pytest.mark.parametrize("alpha", [0.001, 0.2, 1, 4])
def test_the_shares_follow_the_beta_distribution(alpha):
    ours = symmetric_beta(np.full(20_000, alpha), uniform(1, np.arange(20_000), 2))
    numpys, limits = np.random.default_rng(0).beta(alpha, alpha, 20_000), np.linspace(0.01, 0.99, 50)
    assert np.abs((ours[:, None] < limits).mean(0) - (numpys[:, None] < limits).mean(0)).max() < 0.02


def distinct(count, **settings):
    """Records that each have their own class."""
    return digits(count, (3, 12, 16), classes=count, **settings)


@pytest.mark.parametrize("settings", [{}, {"contiguous": True}, {"dtype": "uint8"}])
def test_mixup_blends_neighbours_and_their_labels_alike(settings):
    stream = distinct(21, batch_size=7, shuffle=True) | Image(**settings) | Label(one_hot=21)
    for plain, mixed in zip(stream.epoch(0), (stream | MixUp(2)).epoch(0), strict=True):
        weights = mixed["label"][:, mixed.records]
        assert mixed["label"].dtype == np.float32 and np.allclose(weights.sum(1), 1)
        pairs = (np.arange(7) + 7 * mixed.step) // 2
        assert np.array_equal(weights > 0, pairs[:, None] == pairs)
        expected = np.einsum("nm,mchw->nchw", weights, plain["image"].astype(float))
        np.testing.assert_allclose(mixed["image"], expected, atol=0.501 if "dtype" in settings else 1e-4)
        assert mixed["image"].strides == plain["image"].strides and mixed["image"].dtype == plain["image"].dtype


def test_cutmix_pastes_a_box_and_the_label_has_its_exact_share():
    levels = np.arange(200, dtype=np.float32)
    source = fl.data.Arrays(
        {"image": np.tile(levels.reshape(-1, 1, 1, 1), (3, 12, 16)), "label": levels}, batch_size=50
    )
    stream = source | Image() | MixUp(0, cutmix_alpha=1)
    images, labels = gather(stream, "image"), gather(stream, "label")
    np.testing.assert_allclose(labels, images.mean((1, 2, 3), float), rtol=1e-6)
    for own, image in enumerate(images):
        box = image[0] == own ^ 1
        assert (image[:, ~box] == own).all() and box.sum() == box.any(0).sum() * box.any(1).sum()
    assert 0.15 < np.abs(labels - levels).mean() < 0.35


def test_mixup_and_cutmix_share_the_probability():
    source = fl.data.Arrays(
        {"image": np.tile(np.float32([0, 1]), (16, 16, 300)).T, "label": np.zeros(600)}, batch_size=50
    )
    images = gather(source | Image() | MixUp(8, cutmix_alpha=8, probability=0.6), "image")
    is_cut, is_blended = np.ptp(images, (1, 2, 3)) > 0, images[:, 0, 0, 0] % 1 > 0
    assert 145 < is_cut.sum() < 215 and 145 < is_blended.sum() < 215 and not (is_cut & is_blended).any()


def test_a_net_trains_on_the_soft_targets():
    labels = np.arange(96) % 3
    images = np.random.default_rng(0).normal(100, 20, (96, 3, 4, 4)) + 100 * np.eye(3)[labels][..., None, None]
    source = fl.data.Arrays({"image": images, "label": labels}, batch_size=16, shuffle=True)
    test = source | Image(mean=128, std=64) | Label(one_hot=3)
    scores = fl.layers.InnerProduct(3)(fl.Input("image", (3, 4, 4)), name="scores")
    net = fl.Net(fl.layers.SoftmaxLoss()(scores, fl.Input("label", (3,))))
    model = fl.Job(net, optimizer=fl.optim.SGD(0.05), train=test | MixUp(1, cutmix_alpha=1), test=test, steps=30).run()
    assert model.evaluate(test.epoch(0))["accuracy"] == 1


def test_a_label_outside_the_classes_is_a_bad_record():
    with pytest.raises(DataError, match="has the label 3, but one_hot=3 takes 0 to 2"):
        gather(digits(batch_size=4) | Label(one_hot=3), "label")


@pytest.mark.parametrize(
    "parsers, message",
    [
        ((Image(), Label()), r"put Label\(one_hot=classes\) before it"),
        ((Array("image", shape=(-1,)), Label(one_hot=4)), "put an Image with a size before it"),
        ((Image(), Label(one_hot=4), fl.parsers.Map(lambda record: {"x": 1})), "needs the field 'image'"),
    ],
)
def test_mixup_says_what_it_lacks(parsers, message):
    with pytest.raises(SettingError, match=message):
        gather(fl.Stream(digits(), (*parsers, MixUp())), "image")


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_views_differ_and_share_one_decoding(format, monkeypatch):
    decodings = []
    for owner, name in ((libjpeg.Decoder, "decode"), (decoding, "decode_srgb")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: decodings.append(1) or real(*given))
    source = copies(encoded(scene(90, 120), format), 50)
    crop = Image(24, crop="random_resized", area=(0.05, 0.3), mirror=True, reduced_decoding=False)
    (batch,) = (source | Views({"a": crop, "b": crop, "small": Image(8, crop="random")})).epoch(0)
    assert len(decodings) == 50 and list(batch) == ["a", "b", "small"] and batch["small"].shape == (50, 3, 8, 8)
    assert (batch["a"] != batch["b"]).any((1, 2, 3)).all()
    assert np.array_equal(gather(source | Views({"b": crop}), "b"), batch["b"])


@pytest.mark.parametrize("image", [encoded(scene(200, 160)), np.asarray(scene(200, 160)).transpose(2, 0, 1)], ids=type)
def test_a_view_has_the_pixels_and_the_preprocessing_of_its_image(image):
    views = {"whole": Image(100, mean=3), "centre": Image(30, crop="center", color="grey"), "all": Image(color="bgr")}
    stream = fl.data.Arrays({"image": [image] * 2}, batch_size=2) | Views(views)
    description, (batch,) = json.loads(json.dumps(stream.preprocessing())), stream.epoch(0)
    for name, view in views.items():
        assert np.array_equal(batch[name][1], view.apply(image))
        assert np.array_equal(prepare(description, [image], {name: batch[name].shape[1:]})[name], batch[name][:1])


def test_a_record_that_fails_one_view_is_skipped_in_all():
    files = [encoded(scene(side, side)) for side in (40, 20, 40, 40)]
    source = fl.data.Arrays({"image": [*files, b"text"]}, batch_size=5, max_bad_records=2)
    with (source | Views({"any": Image(8), "large": Image(30, crop="center")})).run() as batches:
        (batch,) = batches
    assert batch.records.tolist() == [0, 2, 3] and len(batch["any"]) == len(batch["large"]) == 3
    assert "too small" in batches.bad_records[0] and "is not a JPEG" in batches.bad_records[1]


def every_recipe(**settings):
    records = [
        {
            "image": b"damaged" if n == 5 else encoded(scene(30 + n, 40, n)),
            "label": n % 4,
            "boxes": np.float32([[1, 2, 20, 25], [15, 5, 38, 12]][: n % 3]),
            "labels": np.arange(n % 3),
        }
        for n in range(23)
    ]
    crop = {"crop": "random_resized", "mirror": True}
    views = {
        "image": Image(16, **crop, rand_augment=(2, 9), erase=0.5, erase_noise=True),
        "other": Image(12, **crop, trivial_augment=True, boxes="boxes"),
    }
    source = fl.data.Records(records, batch_size=7, shuffle=True, max_bad_records=1, **settings)
    boxes = Boxes(["labels"], pad_to=2, field="other.boxes")
    return source | Views(views) | boxes | Label(one_hot=4) | MixUp(1, cutmix_alpha=1)


def contents(batches):
    return [{name: array.tolist() for name, array in batch.items()} for batch in batches]


@pytest.mark.parametrize("settings", [{}, {"refill": False}, {"last_batch": "wrap"}])
def test_recipes_give_the_same_batches_with_any_workers_ranks_and_resume(settings):
    stream = every_recipe(**settings)
    expected = contents(stream.run(2, workers=1))
    assert contents(stream.run(2, workers=3)) == expected and expected[0] != expected[4]
    with stream.run(2) as batches:
        next(batches), next(batches), next(batches)
    assert contents(every_recipe(**settings).run(2, start=batches.position)) == expected[3:]
    for ranks in (2, 3):
        parts = [contents(stream.with_settings(rank=rank, world_size=ranks).run(2)) for rank in range(ranks)]
        joined = [
            {name: [row for part in step for row in part[name]] for name in step[0]}
            for step in zip(*parts, strict=True)
        ]
        assert joined == expected


def test_a_position_notices_each_recipe():
    changes = [{"rand_augment": (2, 9)}, {"rand_augment": (2, 8)}, {"trivial_augment": True}, {"erase": 0.5}, {}]
    parsers = [Image(**change) for change in changes] + [Views({"a": Image(**change)}) for change in changes]
    parsers += [MixUp(), MixUp(1), MixUp(probability=0.5), Label(), Label(one_hot=4), Boxes([]), Boxes([], min_size=2)]
    assert len({(digits() | parser).run(0).position["parsers"] for parser in parsers}) == len(parsers)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Image(rand_augment=True), r"such as \(2, 9\)"),
        (lambda: Image(rand_augment=(0, 9)), "number of operations"),
        (lambda: Image(rand_augment=(2, 31)), "from 0 to 30"),
        (lambda: Image(rand_augment=(2, 9), trivial_augment=True), "not both"),
        (lambda: Image(trivial_augment=True, mean=np.ones((3, 4, 4))), "mean image"),
        (lambda: Image(erase=2), "probability"),
        (lambda: Image(erase=1, erase_area=(0.5, 0.1)), "erase_area"),
        (lambda: Label(one_hot=True), "number of classes"),
        (lambda: MixUp(0), "not both 0"),
        (lambda: MixUp(math.nan), "finite"),
        (lambda: MixUp(probability=2), "from 0 to 1"),
        (lambda: Views([Image()]), "an Image for each field"),
        (lambda: Views({"a": Image(to="b")}), "leave out to='b'"),
        (lambda: Views({"a": Image(), "b": Image(field="depth")}), "same field="),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(SettingError, match=message):
        make()


def test_a_policy_refuses_bands():
    with pytest.raises(DataError, match="has 5 channels"):
        Image(trivial_augment=True).apply(np.zeros((5, 8, 8), np.uint8))
