import json
import pickle
import threading
import time

import numpy as np
import pytest
import trio

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from flowlayers.parsers import Array, Label, Map, Mnist
from tests.stream.sources import Numbers, digits, gather


def values(*each, **settings):
    return fl.data.Records([{"label": value} for value in each], batch_size=len(each), **settings)


def test_labels_are_whole_numbers():
    assert gather(values(1, 2.0, "3", b" -4\n", np.uint8([5])) | Label(), "label").tolist() == [1, 2, 3, -4, 5]
    for bad in (0.5, "cat", float("nan"), np.ones(2)):
        with pytest.raises(DataError, match=r"record 1: has the label"):
            gather(values(1, bad) | Label(), "label")


def test_array_converts_and_blames_the_odd_record():
    out = gather(values([1, 2], [3, 4]) | Array("label", to="box", shape=(2, 1), scale=0.5), "box")
    assert (out.dtype, out.tolist()) == (np.float32, [[[0.5], [1]], [[1.5], [2]]])
    with pytest.raises(DataError, match=r"record 0: has 'label' of shape \(1,\)"):
        gather(values([1], [1, 2], [3, 4]) | Array("label"), "label")
    with pytest.raises(DataError, match=r"record 1: .*do not fit uint8"):
        gather(fl.data.Arrays({"n": [1, 256]}, batch_size=2) | Array("n", dtype="uint8"), "n")


@pytest.mark.parametrize("per", ["record", "batch"])
def test_map_takes_plain_and_async_functions(per):
    async def double(n):
        return 2 * n

    stream = Numbers(5, batch_size=2) | Map(double, field="n", per=per) | Map(lambda r: {"m": r["n"] + 1}, per=per)
    assert gather(stream, "m").tolist() == [1, 3, 5, 7, 9]


def test_a_batch_map_sees_whole_batches_after_a_bad_record():
    source = values(1, "cat", 3, 4, shuffle=True, max_bad_records=1)
    assert (
        gather(source | Label() | Map(lambda n: n * 0 + len(n), field="label", per="batch"), "label").tolist()
        == [4] * 4
    )


def test_map_keeps_to_its_concurrency():
    three, inside, most = threading.Barrier(3, timeout=30), [], []

    def wait(record):
        inside.append(1)
        three.wait()
        time.sleep(0.005)
        most.append(len(inside))
        inside.pop()
        return record

    assert gather(Numbers(12) | Map(wait, concurrency=3), "n", workers=1).tolist() == list(range(12))
    assert max(most) == 3


def test_a_seeded_map_draws_by_place_and_not_by_batch():
    parser = Map(lambda n, random: random.random(), field="n", seeded=True)
    draws = gather(Numbers(9, batch_size=2) | parser, "n", workers=3)
    assert draws.tolist() == gather(Numbers(9, batch_size=5) | parser, "n").tolist()
    assert len({*draws, *gather(Numbers(9) | parser, "n", 1)}) == 18


def test_a_map_that_returns_the_wrong_thing_is_told():
    with pytest.raises(SettingError, match="must return a dict"):
        gather(Numbers(2) | Map(print), "n")
    with pytest.raises(SettingError, match="one row of 'n' for each of 2"):
        gather(Numbers(2, batch_size=2) | Map(sum, field="n", per="batch"), "n")


def test_mnist_normalises_and_resizes():
    source = digits(shape=(28, 28), batch_size=8)
    out = gather(source | Mnist(norm_a=127.5, norm_b=1), "image")
    np.testing.assert_allclose(out[:, 0], gather(source, "image") / 127.5 - 1, atol=1e-6)
    assert gather(source | Mnist(size=29), "image").shape == (20, 1, 29, 29)


def sampled_places(label=0, **distortion):
    """Where each output pixel near the middle was read from, as (y, x) from the centre: two ramps, distorted alike."""
    ramps = np.indices((41, 41), np.float32) - 20
    sources = (fl.data.Arrays({"image": [ramp] * 300, "label": [label] * 300}, batch_size=100) for ramp in ramps)
    return np.stack([gather(source | Mnist(**distortion), "image")[:, 0] for source in sources], axis=-1)


def test_mnist_distortions_have_their_stated_ranges():
    stretch = 10 / sampled_places(scaling=15)[:, 30, 30]
    np.testing.assert_allclose([stretch.min(0), stretch.max(0)], [[0.85] * 2, [1.15] * 2], atol=0.01)
    for label, most in ((0, 15 / 90), (7, 15 / 180)):
        places = sampled_places(label, rotation=15)
        angles = np.degrees(np.arctan2(*places[:, 20, 30].T))
        sheared = np.abs(angles) < 1e-4
        assert 120 < sheared.sum() < 180 and 14 < np.abs(angles).max() < 15.1
        assert np.abs(places[sheared, 30, 20, 1] / 10).max() == pytest.approx(most, abs=0.005)


def test_the_elastic_field_is_smooth_and_as_strong_as_stated():
    field = (sampled_places(elastic=38) - (np.indices((41, 41)).transpose(1, 2, 0) - 20))[:, 10:30, 10:30]
    weights = np.exp(-(np.arange(-10, 11) ** 2) / 72)
    assert field.std() == pytest.approx(38 * np.sum((weights / weights.sum()) ** 2) / 3**0.5, rel=0.1)
    assert np.diff(field, axis=1).std() < field.std() / 3


def test_a_map_may_return_a_field_that_an_earlier_parser_used_up():
    stream = Numbers(3) | fl.parsers.Array("n", to="x") | fl.parsers.Map(lambda record: {"n": record["x"] * 2})
    assert gather(stream, "n").tolist() == [0, 2, 4]


def test_a_plain_function_that_returns_a_coroutine_is_refused():
    with pytest.raises(SettingError, match="async def"):
        gather(Numbers(1) | fl.parsers.Map(lambda n: trio.sleep(0), field="n"), "n")


def test_settings_may_be_numpy_numbers():
    two = np.int64(2)
    source = fl.data.Arrays({"x": np.arange(8).reshape(2, 4)}, batch_size=two, shuffle=np.False_, balanced=np.False_)
    parsers = source | fl.parsers.Array("x", shape=np.array([2, 2])) | fl.parsers.Map(abs, field="x", concurrency=two)
    with (parsers | fl.Prefetch(two)).run() as batches:
        assert next(batches)["x"].shape == (2, 2, 2)
    assert json.loads(json.dumps(batches.position))["epoch"] == 1


@pytest.mark.parametrize("settings", [{"shape": 4}, {"shape": (2.5,)}, {"scale": "2"}, {"scale": float("nan")}])
def test_bad_settings_of_array_are_refused_at_once(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        fl.parsers.Array("x", **settings)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fl.parsers.Image(mirror=0.5), "mirror must be one of"),
        (lambda: fl.parsers.Image(masks="seg", mask_fill=None), "mask_fill must be a whole number"),
        (lambda: fl.parsers.Image(targets="image"), "'image' is the image"),
        (lambda: fl.parsers.Image(4, crop="random_resized", aspect=(1, np.inf)), "aspect must be finite"),
        (lambda: Mnist(rotation=np.nan), "rotation must be a finite number"),
        (lambda: Mnist(norm_a="255"), "norm_a must be a finite number"),
        (lambda: fl.Prefetch(upload="cuda"), "upload must be a function"),
    ],
)
def test_settings_of_the_wrong_kind_are_refused_at_once(make, message):
    with pytest.raises(SettingError, match=message):
        make()


def test_a_stream_can_be_sent_to_another_process():
    stream = digits() | fl.parsers.Image(4, crop="random", cache_bytes=1000)
    assert np.array_equal(gather(pickle.loads(pickle.dumps(stream)), "image"), gather(stream, "image"))


def test_prepare_does_not_take_a_path_for_a_list_of_letters():
    with pytest.raises(DataError, match="takes a list of images"):
        fl.parsers.prepare({"version": 1, "fields": {}}, "photo.jpg", (3, 4, 4))
