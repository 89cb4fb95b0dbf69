"""Ordinary and damaged image files, with Pillow as the reference."""

import io
import struct

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import flowlayers as fl
from flowlayers.errors import DataError
from flowlayers.parsers import Image, image_batch, libjpeg, turbojpeg
from tests.stream.sources import encoded, gather, scene


def decoded(data, **settings):
    return Image(**settings).apply(data).transpose(1, 2, 0)


def reference(data):
    image = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGBA")
    return np.asarray(PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image))[..., :3]


def translucent(mode):
    image = scene().convert(mode)
    image.putalpha(scene(seed=1).convert("L"))
    return image


FILES = {
    "jpeg": encoded(scene()),
    "grey": encoded(scene().convert("L")),
    "cmyk": encoded(scene().convert("CMYK")),
    "progressive": encoded(scene(), progressive=True),
    "restarts": encoded(scene(), restart_marker_blocks=2),
    "trailing bytes": encoded(scene()) + b"\xff\x01 more",
    "png": encoded(scene(), "PNG"),
    "one bit": encoded(scene().convert("1"), "PNG"),
    "palette": encoded(scene().convert("P"), "PNG"),
    "transparent palette": encoded(scene().quantize(8), "PNG", transparency=2),
    "transparent grey": encoded(scene().convert("L"), "PNG", transparency=120),
    "alpha": encoded(translucent("RGB"), "PNG"),
    "grey alpha": encoded(translucent("L"), "PNG"),
    "webp": encoded(scene(), "WEBP"),
    "lossless webp": encoded(scene(), "WEBP", lossless=True),
    "alpha webp": encoded(translucent("RGB"), "WEBP"),
    "bmp": encoded(scene(), "BMP"),
    "gif": encoded(scene(), "GIF"),
    "tiff": encoded(scene(), "TIFF"),
    "ppm": encoded(scene(), "PPM"),
}


@pytest.mark.parametrize("name", FILES)
def test_ordinary_files_decode_as_in_pillow(name):
    np.testing.assert_allclose(decoded(FILES[name]), reference(FILES[name]), atol=2 if name == "cmyk" else 1)


def test_sixteen_bits_are_scaled():
    data = encoded(PIL.Image.fromarray(np.uint16([[0, 257, 32896, 65535]])), "PNG")
    assert decoded(data, color="grey").ravel().tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(format, orientation):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    data = encoded(scene(), format, exif=exif)
    np.testing.assert_allclose(decoded(data), reference(data), atol=1)


def test_a_cameras_orientations(shared):
    images = gather(fl.data.Folder(shared / "exif", batch_size=8) | Image((40, 60), antialias=True), "image")
    assert np.abs(images - images[0]).mean(axis=(1, 2, 3)).max() < 3


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_refused(name):
    with pytest.raises(DataError, match=r"truncated|corrupt"):
        decoded(FILES[name][: len(FILES[name]) * 3 // 4], size=8, crop="random_resized")


def test_garbage_is_refused():
    data = bytearray(encoded(scene(300, 300)))
    data[2000:4000] = np.random.default_rng(0).bytes(2000)
    for bad, message in ((bytes(data), "JPEG"), (b"<html>", "is not a JPEG, PNG")):
        with pytest.raises(DataError, match=message):
            decoded(bad)


def test_a_huge_image_is_refused_from_its_header(monkeypatch):
    monkeypatch.delattr(cv2, "imdecode")
    data = FILES["png"][:16] + struct.pack(">II", 30_000, 30_000) + FILES["png"][24:]
    with pytest.raises(DataError, match="30000x30000, which is over max_pixels"):
        decoded(data, size=8)
    for data in FILES.values():
        with pytest.raises(DataError, match="64x48"):
            decoded(data, max_pixels=3000)


@pytest.mark.parametrize("decoder", ["opencv", "turbojpeg", "libjpeg"])
@pytest.mark.parametrize("color", [None, "grey"])
def test_partial_decoding_and_the_cache_never_change_a_pixel(decoder, color, monkeypatch, capfd):
    if decoder != "libjpeg":
        monkeypatch.setattr(libjpeg, "decoder", lambda: None)
    if decoder != "turbojpeg":
        monkeypatch.setenv("FLOWLAYERS_TURBOJPEG", "off")
    elif turbojpeg.library() is None:
        pytest.skip("libturbojpeg 3 is not installed")
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (203, 181, 3), np.uint8))
    files = [encoded(noise, subsampling=kind, progressive=more) for kind in (0, 1, 2) for more in (False, True)]
    source = fl.data.Arrays({"image": [*files, encoded(noise.convert("L"))] * 12}, batch_size=16)
    for size in (9, 30, 120):
        settings = {"crop": "random_resized", "area": (0.01, 1), "color": color}
        whole = gather(source | Image(size, cache_bytes=1 << 30, **settings), "image")
        assert np.array_equal(gather(source | Image(size, **settings), "image"), whole)
    assert capfd.readouterr().err == ""


def test_the_cache_spares_decoding_up_to_its_size(monkeypatch):
    monkeypatch.setattr(libjpeg, "decoder", lambda: None)
    monkeypatch.setenv("FLOWLAYERS_TURBOJPEG", "off")
    files = [encoded(scene(seed=seed)) for seed in range(10)]
    stream = fl.data.Arrays({"image": files}) | Image(cache_bytes=48 * 64 * 3 * 6)
    first, calls, decode = gather(stream, "image"), [], cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *arguments: calls.append(1) or decode(*arguments))
    assert np.array_equal(gather(stream, "image", 1), first)
    assert len(calls) == 4


def test_large_photos_are_decoded_at_a_reduced_size(monkeypatch):
    data, sizes, resample = encoded(scene(800, 1200)), [], image_batch.resample
    monkeypatch.setattr(
        image_batch, "resample", lambda pixels, *rest: sizes.append(pixels.shape) or resample(pixels, *rest)
    )
    monkeypatch.setattr(image_batch, "resizes_as_opencv", lambda: False)
    reduced, full = decoded(data, size=150), decoded(data, size=150, reduced_decoding=False)
    assert sizes == [(200, 300, 3), (800, 1200, 3)]
    assert np.abs(reduced - full).mean() < 1
