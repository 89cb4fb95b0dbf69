"""TIFF, PNM, GIF, HEIC, AVIF and colour profiles. Each file is written from known pixels, which must come back."""

import io
import json
import struct
import sys

import cv2
import numpy as np
import PIL.Image
import PIL.ImageCms
import pillow_heif
import pytest
import tifffile

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from flowlayers.parsers import Image, prepare
from flowlayers.parsers.srgb import to_srgb
from tests.parsers.test_files import decoded, reference
from tests.stream.sources import encoded, gather, scene

BANDS = np.random.default_rng(0).integers(0, 256, (21, 19, 13), np.uint8)
GREY, RGB, ALPHA = BANDS[..., :1], BANDS[..., :3], BANDS[..., 3:4]
SRGB = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
STORAGE = {
    "plain": {},
    "planar": {"planarconfig": "separate"},
    "lzw": {"compression": "lzw", "predictor": True, "rowsperstrip": 8},
    "planar lzw": {"compression": "lzw", "planarconfig": "separate"},
    "deflate tiles": {"compression": "zlib", "predictor": True, "tile": (16, 16)},
    "lzw tiles": {"compression": "lzw", "tile": (16, 16)},
    "big zstd": {"compression": "zstd", "bigtiff": True},
    "big lzw": {"compression": "lzw", "bigtiff": True},
    "big-endian lzw": {"compression": "lzw", "byteorder": ">"},
}


def tiff(values, planarconfig="contig", **options):
    if values.shape[2] == 1:
        values, planarconfig = values[..., 0], None
    elif planarconfig == "separate":
        values = np.moveaxis(values, 2, 0)
    tifffile.imwrite(file := io.BytesIO(), values, planarconfig=planarconfig, **options)
    return file.getvalue()


def widened(levels, dtype):
    """Levels of 0 to 255, spread over the range of `dtype`."""
    if np.dtype(dtype).kind == "f":
        return (levels / 255).astype(dtype)
    return np.rint(levels * (np.iinfo(dtype).max / 255)).astype(dtype)


def over_white(colors):
    return 255 - (255.0 - colors) * ALPHA / 255


def field(data, kind):
    source = fl.data.Records([{"image": np.zeros(BANDS.shape[:2]), "other": data}])
    return gather(source | Image(**{kind: "other"}), "other")[0]


KINDS = {
    "grey": (GREY, {"photometric": "minisblack"}, GREY),
    "white is zero": (255 - GREY, {"photometric": "miniswhite"}, GREY),
    "rgb": (RGB, {"photometric": "rgb"}, RGB),
    "alpha": (BANDS[..., :4], {"photometric": "rgb", "extrasamples": [2]}, over_white(RGB)),
    "premultiplied": (
        np.dstack([RGB * (ALPHA / 255), ALPHA]),
        {"photometric": "rgb", "extrasamples": [1]},
        over_white(RGB),
    ),
    "grey alpha": (np.dstack([GREY, ALPHA]), {"photometric": "minisblack", "extrasamples": [2]}, over_white(GREY)),
    "infrared": (BANDS[..., :4], {"photometric": "rgb", "extrasamples": [0]}, BANDS[..., :4]),
    "cmyk": (BANDS[..., :4], {"photometric": "separated"}, (255.0 - RGB) * (255 - ALPHA) / 255),
    **{f"{n} bands": (BANDS[..., :n], {"photometric": "minisblack"}, BANDS[..., :n]) for n in (2, 3, 4, 13)},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "float16", "float32"])
def test_a_tiff_gives_its_picture_however_it_is_stored(kind, dtype):
    stored, tags, expected = KINDS[kind]
    expected = expected.repeat(3, 2) if expected.shape[2] == 1 else expected
    for name, storage in STORAGE.items():
        # Rounding the premultiplied colours and rounding the result each cost half a level.
        np.testing.assert_allclose(
            decoded(tiff(widened(stored, dtype), **tags, **storage)), expected, atol=1, err_msg=name
        )


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int32", "float32", "float64"])
@pytest.mark.parametrize("kind", ["grey", "white is zero", "rgb", "alpha", "13 bands"])
def test_a_target_is_the_stored_numbers(kind, dtype):
    stored, tags, _ = KINDS[kind]
    for storage in ("plain", "lzw", "planar lzw"):
        assert np.array_equal(
            field(tiff(stored.astype(dtype), **tags, **STORAGE[storage]), "targets"), stored.transpose(2, 0, 1)
        )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_every_tiff_decoder_turns_the_picture_upright(orientation, dtype):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    expected = reference(encoded(PIL.Image.fromarray(RGB), "PNG", exif=exif))
    for storage in STORAGE.values():
        data = tiff(widened(RGB, dtype), photometric="rgb", extratags=[(274, 3, 1, orientation)], **storage)
        assert np.array_equal(decoded(data), expected)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *((mode, kind) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "LAB") for kind in (None, "tiff_lzw")),
        ("1", "group4"),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("YCbCr", "tiff_lzw"),
        ("RGB", "packbits"),
    ],
)
def test_the_tiffs_of_paint_programs_need_no_extra(mode, compression, monkeypatch):
    data = encoded(scene().convert(mode), "TIFF", compression=compression)
    expected = reference(data)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    np.testing.assert_allclose(decoded(data), expected, atol=1)


def test_opencvs_tiffs_need_no_extra_and_a_rarer_kind_names_it(monkeypatch):
    rare = tiff(BANDS, photometric="minisblack", compression="lzw")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    for dtype in ("uint8", "uint16"):
        data = cv2.imencode(".tif", widened(BANDS[..., [2, 1, 0, 3]], dtype))[1].tobytes()
        np.testing.assert_allclose(decoded(data), over_white(RGB), atol=0.5)
    with pytest.raises(SettingError, match=r"13 band.*LZW needs the `images` extra"):
        decoded(rare)


@pytest.mark.parametrize("bits", [1, 2, 4, 12])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_packed_bits_span_their_own_range(bits, photometric):
    largest = 2**bits - 1
    values = (GREY.astype(int) * 77 % (largest + 1)).astype({1: bool, 12: np.uint16}.get(bits, np.uint8))
    data, levels = tiff(values, photometric=photometric, bitspersample=bits), values * (255 / largest)
    expected = levels if photometric == "minisblack" else 255 - levels
    np.testing.assert_allclose(decoded(data, color="grey"), expected, atol=0.5)
    assert np.array_equal(field(data, "masks"), values[..., 0])


@pytest.mark.parametrize(
    "options", [{"format": "GIF", "optimize": False}, {"format": "TIFF"}, {"format": "TIFF", "compression": "tiff_lzw"}]
)
def test_a_palette_gives_colours_for_a_picture_and_indices_for_a_mask(options):
    image, palette = PIL.Image.fromarray(GREY[..., 0] % 7), BANDS[0, :7, :3]
    image.putpalette(palette.tobytes())
    data = encoded(image, **options)
    assert np.array_equal(decoded(data), palette[GREY[..., 0] % 7])
    assert np.array_equal(field(data, "masks"), GREY[..., 0] % 7)


@pytest.mark.parametrize("mode", ["P", "1", "CMYK", "YCbCr"])
def test_a_pillow_image_gives_its_colours_and_not_its_numbers(mode):
    image = scene().convert(mode)
    assert np.array_equal(decoded(image, color="rgb"), image.convert("RGB"))


def test_a_mask_that_lies_across_its_image_is_refused_and_not_stretched():
    with pytest.raises(DataError, match=r"is 21x19, but its image is 19x21.*EXIF"):
        field(GREY[..., 0].T, "masks")


def test_a_gif_needs_no_opencv_and_gives_its_first_frame_over_white(monkeypatch):
    monkeypatch.delattr(cv2, "imdecode")
    data = encoded(scene().quantize(8), "GIF", transparency=2, save_all=True, append_images=[scene(seed=1)])
    assert np.array_equal(decoded(data), reference(data)) and (decoded(data) == 255).all(axis=2).any()


def test_color_takes_the_colours_from_among_bands_or_says_that_there_are_none():
    infrared = tiff(BANDS[..., :4], photometric="rgb", extrasamples=[0])
    assert np.array_equal(decoded(infrared, color="bgr"), RGB[..., ::-1])
    with pytest.raises(DataError, match="13 bands that are not marked as colours"):
        decoded(tiff(BANDS, photometric="minisblack"), color="rgb")
    with pytest.raises(DataError, match="19x21 with 13 bands, which is over max_pixels"):
        decoded(tiff(BANDS, photometric="minisblack"), max_pixels=1000)


def test_bands_keep_their_precision_and_a_model_prepares_them_as_its_stream_did():
    values = BANDS.astype(np.uint16) * 39
    data = tiff(values, photometric="minisblack")
    np.testing.assert_allclose(decoded(data), values / 257, rtol=1e-6)
    stream = fl.data.Arrays({"image": [data]}) | Image(8, value_range=(0, 10_000), mean=range(13), antialias=True)
    description = json.loads(json.dumps(stream.preprocessing()))
    assert description["fields"]["image"]["channels"] == 13
    assert np.array_equal(prepare(description, [data], (13, 8, 8))["image"], gather(stream, "image"))


@pytest.mark.parametrize(("dtype", "black", "white"), [("float32", 0, 255), ("float32", -1, 1), ("int16", -255, 510)])
def test_values_with_no_range_of_their_own_need_value_range(dtype, black, white):
    data = tiff((black + GREY * ((white - black) / 255)).astype(dtype))
    with pytest.raises(DataError, match=rf"holds {dtype} values from .*value_range="):
        decoded(data)
    np.testing.assert_allclose(decoded(data, color="grey", value_range=(black, white)), GREY, atol=1e-4)


def test_value_range_clips_deep_files_and_leaves_bytes_alone():
    deep = encoded(PIL.Image.fromarray(np.uint16([[0, 1000, 4000, 9000]])), "PNG")
    assert decoded(deep, color="grey", value_range=(0, 4000)).ravel().tolist() == pytest.approx([0, 63.75, 255, 255])
    assert np.array_equal(decoded(tiff(RGB), value_range=(0, 4000)), RGB)
    with pytest.raises(SettingError, match="value_range must be"):
        Image(value_range=(1, 1))


def test_floats_may_overshoot_and_be_missing():
    assert decoded(tiff(np.float32([[[-0.02], [np.nan], [0.2], [1.02]]])), color="grey").ravel().tolist() == [
        0,
        0,
        51,
        255,
    ]


def test_pages_are_channels_where_the_file_says_so_and_never_dropped_in_silence(caplog):
    def stack(**options):
        tifffile.imwrite(file := io.BytesIO(), BANDS.transpose(2, 0, 1), **options)
        return file.getvalue()

    for kind in ("imagej", "ome"):
        assert np.array_equal(decoded(stack(**{kind: True}, metadata={"axes": "CYX"})), BANDS)
    with pytest.raises(DataError, match=r"stack of shape \(13, 21, 19\)"):
        decoded(stack())
    with tifffile.TiffWriter(pyramid := io.BytesIO()) as writer:
        writer.write(RGB)
        writer.write(RGB[::2, ::2], subfiletype=1)
    assert np.array_equal(decoded(pyramid.getvalue()), RGB) and not caplog.text
    assert np.array_equal(decoded(stack(metadata=None), color="grey"), GREY) and "only the first is read" in caplog.text


@pytest.mark.parametrize(
    ("first", "options"),
    [(GREY[..., 0], {"imagej": True, "metadata": {"axes": axes}}) for axes in ("ZYX", "TYX")]
    + [(RGB, {"photometric": "rgb"})],
)
def test_a_stack_of_slices_frames_or_colour_pictures_gives_its_first(caplog, first, options):
    tifffile.imwrite(file := io.BytesIO(), np.stack([first, 255 - first]), **options)
    assert (decoded(file.getvalue()) == np.atleast_3d(first)).all() and "only the first is read" in caplog.text


@pytest.mark.parametrize("storage", STORAGE)
def test_a_truncated_tiff_is_refused(storage):
    with pytest.raises(DataError, match="truncated"):
        decoded(tiff(widened(RGB, "uint16"), photometric="rgb", **STORAGE[storage])[:-40])


@pytest.mark.parametrize("largest", [1, 15, 100, 255, 256, 1023, 65535])
@pytest.mark.parametrize("kind", ["P2", "P3", "P5", "P6"])
@pytest.mark.parametrize("header", ["{}\n19 21\n{}\n", "{} # made by hand\r19\t21 #\n{} ", "{}\r\n19 21\r\n{}\r\n"])
def test_a_pnm_spans_its_largest_value(kind, largest, header):
    values = np.rint((GREY if kind in ("P2", "P5") else RGB) * (largest / 255)).astype(">u2" if largest > 255 else "u1")
    body = " ".join(map(str, values.ravel())).encode() if kind in ("P2", "P3") else values.tobytes()
    data = header.format(kind, largest).encode() + body
    np.testing.assert_allclose(decoded(data), np.broadcast_to(values * (255 / largest), RGB.shape), atol=0.501)
    assert np.array_equal(field(data, "targets"), values.transpose(2, 0, 1))


def test_a_bitmap_has_1_for_black():
    for data in (b"P1\n3 1\n0 1 0", b"P4\n3 1\n\x40"):
        assert decoded(data, color="grey").ravel().tolist() == [255, 0, 255]


def modern(image, format, **options):
    """Without loss but for rounding, which the way through YCbCr adds."""
    if format == "AVIF":
        return encoded(image, format, quality=100, subsampling="4:4:4", **options)
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=-1, chroma=444, **options)
    return file.getvalue()


@pytest.mark.parametrize("format", ["AVIF", "HEIC"])
def test_heic_and_avif_are_upright_and_over_white(format, tmp_path):
    translucent = PIL.Image.fromarray(np.dstack([scene(), scene(seed=1).convert("L")]))
    for image, orientation in ((scene(), 1), (scene(), 6), (scene(), 2), (translucent, 1), (scene().convert("L"), 8)):
        exif = PIL.Image.Exif()
        exif[274] = orientation
        data = modern(image, format, exif=exif.tobytes())
        expected = reference(data if format == "AVIF" else encoded(image, "PNG", exif=exif))  # Pillow opens no HEIC
        np.testing.assert_allclose(decoded(data), expected, atol=2 if format == "HEIC" else 1)
    (tmp_path / f"a.{format}").write_bytes(data)
    fl.data.write_tar(tmp_path / "a.tar", fl.data.Folder(tmp_path))
    assert fl.data.Tar(tmp_path / "a.tar")[0] == {"image": data}
    with pytest.raises(DataError, match="truncated or corrupt"):
        decoded(data[: len(data) * 3 // 4])


@pytest.mark.parametrize(("mode", "values"), [("RGB;16", RGB), ("L;16", GREY)])
def test_a_heic_of_ten_bits_is_scaled(mode, values):
    deep = pillow_heif.from_bytes(mode, (19, 21), widened(values, "uint16").tobytes())
    deep.save(file := io.BytesIO(), quality=-1, chroma=444)
    np.testing.assert_allclose(decoded(file.getvalue()), np.broadcast_to(values, RGB.shape), atol=2)


def test_heic_names_its_extra(monkeypatch):
    data = modern(scene(), "HEIC")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(SettingError, match="HEIC needs the `images` extra"):
        decoded(data)


def swapped_profile(padding=0):
    """sRGB with the red and the blue primary changing places, so that converting from it reverses the channels."""
    profile = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ") + bytes(padding)
    return struct.pack(">I", len(profile)) + profile[4:]


def small_profile(space, connection, tag, content):
    header = SRGB[4:8] + b"\2\x10\0\0" + b"scnr" + space + connection + SRGB[24:128]
    return struct.pack(">I", 144 + len(content)) + header + struct.pack(">I4sII", 1, tag, 144, len(content)) + content


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
@pytest.mark.parametrize("padding", [0, 150_000])
def test_colours_are_converted_from_their_profile(format, padding):
    write = modern if format in ("AVIF", "HEIC") else encoded
    plain, tagged = write(scene(), format), write(scene(), format, icc_profile=swapped_profile(padding))
    expected = decoded(plain)[..., ::-1]
    np.testing.assert_allclose(decoded(tagged), expected, atol=1)
    np.testing.assert_allclose(decoded(tagged, color="grey")[..., 0], expected @ [0.299, 0.587, 0.114], atol=1.5)
    crop = {"size": 10, "crop": "random_resized", "cache_bytes": padding}
    np.testing.assert_allclose(decoded(tagged, **crop), decoded(plain, **crop)[..., ::-1], atol=1)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_a_grey_profile_changes_a_picture_and_not_a_mask(format):
    linear = small_profile(b"GRAY", b"XYZ ", b"kTRC", b"curv" + struct.pack(">IIH2x", 0, 1, 256))
    data = encoded(PIL.Image.new("L", (19, 21), 55), format, icc_profile=linear)
    np.testing.assert_allclose(decoded(data), 255 * (1.055 * (55 / 255) ** (1 / 2.4) - 0.055), atol=1)
    assert (field(data, "masks") == 55).all()


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_a_cmyk_profile_takes_the_place_of_the_formula(format):
    """In this profile only cyan darkens the paper, from white to black."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + b"\xff\x80\x80" * 8 + b"\0\x80\x80" * 8
    profile = small_profile(b"CMYK", b"Lab ", b"A2B0", table + ramp * 3)
    for inks, level in (((255, 0, 0, 0), 0), ((0, 255, 0, 255), 255)):
        data = encoded(PIL.Image.new("CMYK", (32, 32), inks), format, icc_profile=profile)
        np.testing.assert_allclose(decoded(data, size=4), level, atol=1)


def test_an_srgb_profile_costs_no_conversion_and_a_damaged_one_is_told_of(caplog):
    assert to_srgb(SRGB, 3) is None and to_srgb(swapped_profile(), 1) is None
    assert np.array_equal(decoded(encoded(scene(), icc_profile=SRGB[:200])), decoded(encoded(scene())))
    assert "ICC profile is damaged" in caplog.text
