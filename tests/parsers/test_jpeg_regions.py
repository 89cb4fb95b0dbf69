"""A region of a JPEG has the pixels of OpenCV's full decode, or is declined."""

import contextlib
import math
import platform

import cv2
import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import _imaging

import flowlayers as fl
from flowlayers.errors import DataError
from flowlayers.parsers import Image, decoding, huffman, image_kernels, libjpeg, stored_images
from flowlayers.parsers.augmentation import Box
from flowlayers.parsers.headers import addresses_of
from tests.parsers.test_fuzzing import SAMPLES, damaged
from tests.stream.sources import encoded, gather, scene

SAMPLINGS = [getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{name}") for name in (444, 422, 420, 440, 411)]
WORKSPACE = np.empty(1, huffman.WORKSPACE)


@pytest.fixture(autouse=True)
def small_files_too(monkeypatch):
    if libjpeg.decoder() is None:
        pytest.skip("this Pillow has no shared libjpeg-turbo 3")
    monkeypatch.setattr(libjpeg, "_SHORTEST_FOR_HUFFMAN", 0)


@st.composite
def jpegs(draw, progressive=False, restarts=0):
    height, width, grain = draw(st.integers(1, 90)), draw(st.integers(1, 90)), draw(st.sampled_from([0, 10, 300]))
    pixels = np.asarray(scene(height, width)) + np.random.default_rng(0).normal(0, grain, (height, width, 3))
    options = {
        cv2.IMWRITE_JPEG_QUALITY: draw(st.sampled_from([5, 75, 100])),
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: draw(st.sampled_from(SAMPLINGS)),
        cv2.IMWRITE_JPEG_OPTIMIZE: draw(st.integers(0, 1)),
        cv2.IMWRITE_JPEG_PROGRESSIVE: int(progressive),
        cv2.IMWRITE_JPEG_RST_INTERVAL: restarts,
    }
    pixels = pixels.clip(0, 255).astype(np.uint8)[..., : draw(st.sampled_from([3, 3, 1]))].copy()
    return cv2.imencode(".jpg", pixels, [number for option in options.items() for number in option])[1].tobytes()


def compare(data, draw):
    """Checks a random region. Returns whether it was decoded, and whether `huffman.py` took the file."""
    header, reduction = decoding.checked_header(data, 1 << 16), draw(st.sampled_from([1, 1, 2, 4, 8]))
    rows, columns = math.ceil(header.height / reduction), math.ceil(header.width / reduction)
    top, left, channels = (
        draw(st.integers(0, rows - 1)),
        draw(st.integers(0, columns - 1)),
        draw(st.sampled_from([3, 1])),
    )
    box = Box(top, left, draw(st.integers(1, rows - top)), draw(st.integers(1, columns - left)))
    job = int(addresses_of([data])[0]), len(data), reduction, *box
    region = libjpeg.decoder().decode(np.array([job]), channels).pixels(0)
    if region is not None:
        assert np.array_equal(region, box.of(decoding.decode_jpeg(data, header, channels == 1, reduction)))
    return region is not None, bool(huffman.region_reader().ctypes(*job, WORKSPACE.ctypes.data))


@settings(max_examples=200)
@given(jpegs(), st.data())
def test_baseline_files(data, draws):
    assert compare(data, draws.draw) == (True, True)


@given(jpegs(progressive=True) | jpegs(restarts=2), st.data())
def test_other_files_are_left_to_libjpeg(data, draws):
    assert compare(data, draws.draw) == (True, False)


@settings(max_examples=300)
@given(jpegs().flatmap(damaged), st.data())
def test_damaged_files(data, draws):
    with contextlib.suppress(DataError):
        compare(data, draws.draw)


def test_a_file_with_missing_data_or_tables_is_declined():
    whole = encoded(scene(64, 64), quality=95)
    short, tableless = whole[:-400] + whole[-2:], whole.replace(b"\xff\xdb", b"\xff\xfe")
    files = [whole, short, whole, tableless]
    jobs = [(int(at), len(file), 1, 0, 0, 64, 64) for at, file in zip(addresses_of(files), files, strict=True)]
    assert (libjpeg.decoder().decode(np.array(jobs), 3).boxes[:, 0] < 0).tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    "options",
    [
        {"size": 20, "crop": "random_resized", "mirror": True, "color": "bgr", "mean": (1, 2, 3)},
        {"size": (20, 30), "crop": "random_resized", "mirror": True, "std": (1, 2, 3)},
        {"size": 20, "crop": "padded", "resize": 22, "mirror": True, "reduced_decoding": False},
        {"size": 20, "crop": "random", "resize": 24, "color": "grey", "dtype": "uint8"},
        {"size": 20, "crop": "padded", "resize": 20, "antialias": True, "contrast": 0.5},
    ],
)
def test_a_batch_of_mixed_files_is_the_same_without_libjpeg(options, monkeypatch):
    monkeypatch.setenv("FLOWLAYERS_TURBOJPEG", "off")
    monkeypatch.setattr(stored_images, "_PIXELS_AT_ONCE", 500_000)
    large = [encoded(scene(300, 400, seed)) for seed in range(2)] * 3
    files = [
        *large,
        SAMPLES["tagged JPEG"],
        SAMPLES["png"],
        SAMPLES["cmyk"],
        SAMPLES["grey"],
        b"\xff\xd8\xff",
        large[0],
    ]
    files.insert(1, large[0][:-4000] + large[0][-2:])
    stream = fl.data.Arrays({"image": files}, batch_size=len(files), max_bad_records=1) | Image(**options)
    found = gather(stream, "image")
    monkeypatch.setattr(libjpeg, "decoder", lambda: None)
    assert len(found) == len(files) - 1 and np.array_equal(found, gather(stream, "image"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenCV may round in another way here")
@settings(max_examples=200)
@given(*[st.integers(1, 4) | st.integers(1, 300)] * 4)
def test_the_resizing_kernel_gives_the_pixels_of_opencv(height, width, new_height, new_width):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width + 2, 3), np.uint8)
    box, place = np.array([[0, pixels.strides[0], height, width]]), np.array([[0, new_height, new_width, 0, 0, 0]])
    out, zeros = np.empty((1, new_height, 3 * new_width), np.float32), np.zeros(3 * new_width, np.float32)
    image_kernels.resize_and_write(pixels.ravel(), box, place, zeros, zeros + 1, out)
    assert np.array_equal(out.ravel(), cv2.resize(pixels[:, :width], (new_width, new_height)).ravel())
    assert image_kernels.resizes_as_opencv()


@pytest.mark.parametrize("scans", [1, 2, 5, 9])
def test_a_progressive_file_without_its_last_scans_has_the_pixels_of_a_full_decode(scans):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    whole = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_PROGRESSIVE, 1])[1].tobytes()
    data = b"\xff\xda".join(whole.split(b"\xff\xda")[: scans + 1]) + b"\xff\xd9"
    source, options = fl.data.Arrays({"image": [data] * 16}, batch_size=16), {"size": 64, "crop": "random_resized"}
    expected = gather(source | Image(**options, cache_bytes=1 << 20), "image")  # The cache holds full decodes.
    assert np.array_equal(gather(source | Image(**options), "image"), expected)


def test_a_file_too_wide_for_libjpeg_is_bad_whatever_the_crop():
    data = cv2.imencode(".jpg", np.zeros((16, 40000), np.uint8))[1].tobytes()
    at = data.index(b"\xff\xc0") + 5
    with pytest.raises(DataError, match="corrupt"):
        Image(8, crop="random_resized").apply(data[:at] + (8).to_bytes(2) + (65520).to_bytes(2) + data[at + 4 :])


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (_imaging, "libjpeg_turbo_version", None),
        (_imaging, "libjpeg_turbo_version", "2.1.5"),
        (_imaging, "libjpeg_turbo_version", "4.0.0"),
        (platform, "machine", lambda: "ppc64le"),
        (numba.config, "DISABLE_JIT", 1),
        (libjpeg, "_INTERFACES", ((90, 632), (62, 640))),
    ],
)
def test_an_unknown_library_or_platform_is_not_used(owner, name, value, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    assert libjpeg._table.__wrapped__() is None


def test_missing_data_beside_the_last_rows_of_a_box_is_noticed():
    whole = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 256, (32, 128, 3), np.uint8))[1].tobytes()
    data = whole[:-100] + whole[-2:]
    job = int(addresses_of([data])[0]), len(data), 1, 0, 0, 32, 16
    assert libjpeg.decoder().decode(np.array([job]), 3).pixels(0) is None
