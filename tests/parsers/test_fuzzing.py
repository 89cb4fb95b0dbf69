"""Whatever is done to an image file, it gives its picture or a flowlayers error, in bounded memory."""

import contextlib
import io
import struct
import tracemalloc

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowlayers.errors import DataError
from flowlayers.parsers import headers
from flowlayers.parsers.decoding import checked_header, decode_values
from tests.parsers.test_files import FILES, decoded
from tests.parsers.test_formats import BANDS, RGB, modern, swapped_profile, tiff, widened
from tests.stream.sources import encoded, scene

MAX_PIXELS, MAX_BYTES = 1 << 16, 128 << 20
TURNED = PIL.Image.Exif()
TURNED[274] = 6
TAGGED = {"exif": TURNED.tobytes(), "icc_profile": swapped_profile()}
SAMPLES = FILES | {
    **{f"tagged {format}": encoded(scene(), format, **TAGGED) for format in ("JPEG", "PNG", "WEBP")},
    **{format: modern(scene(), format, **TAGGED) for format in ("AVIF", "HEIC")},
    "lzw tiff": encoded(scene().convert("P"), "TIFF", compression="tiff_lzw"),
    "deep tiff": tiff(widened(RGB, "uint16"), compression="lzw"),
    "tiled bands": tiff(BANDS, "separate", photometric="minisblack", compression="zlib", tile=(16, 16)),
    "ome tiff": tiff(BANDS, "separate", photometric="minisblack", ome=True),
    "text pgm": b"P2 # a comment\n3 2\n1023\n0 1 2 3 4 1023\n",
}
JPEGS = ("jpeg", "grey", "cmyk", "progressive", "restarts", "tagged JPEG")
MARKERS = st.builds(
    lambda marker: bytes([0xFF, marker]), st.sampled_from([0, 0xC0, 0xC2, 0xD0, 0xD8, 0xD9, 0xDA, 0xE1, 0xE2, 0xFF])
)
PIECES = st.binary(max_size=4) | MARKERS | st.sampled_from([b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\x7f\xff"])


@st.composite
def damaged(draw, data):
    """A few overwrites, insertions and cuts, more often near the ends, where headers lie."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        at, piece = draw(st.integers(-200, 400) | st.integers(0, len(data))) % len(data), draw(PIECES)
        data[at : at + draw(st.sampled_from([len(piece), len(piece), len(piece), 0, 50]))] = piece
        data = data or bytearray(1)
    return bytes(data)


@contextlib.contextmanager
def bounded_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", SAMPLES)
@given(st.data())
def test_a_damaged_file_has_the_size_that_its_header_states_or_is_refused(name, draws):
    data = draws.draw(damaged(SAMPLES[name]))
    with bounded_memory(), contextlib.suppress(DataError):
        header = checked_header(data, MAX_PIXELS)
        pixels = decoded(data, max_pixels=MAX_PIXELS)
        assert pixels.shape == (*header.size, header.channels) and 0 <= pixels.min() <= pixels.max() <= 255
        assert decode_values(data, header, indices=True).shape[:2] == header.size
        if name == "png":  # its chunks have checksums
            assert np.array_equal(pixels, decoded(SAMPLES[name]))


@pytest.mark.parametrize("name", JPEGS)
@given(st.data())
def test_the_walk_of_a_jpeg_stays_inside_it_and_agrees_with_pillow(name, draws):
    data = draws.draw(damaged(SAMPLES[name]))
    array = np.frombuffer(data, np.uint8)
    with pytest.MonkeyPatch.context() as patch:  # as plain Python, whose indexing is checked
        patch.setattr(headers, "_word", headers._word.py_func)
        assert headers._walk_jpeg.py_func(array) == headers._walk_jpeg(array)
    try:
        header, image = checked_header(data, MAX_PIXELS), PIL.Image.open(io.BytesIO(data))
    except (DataError, OSError, ValueError):
        return
    assert (header.width, header.height) == image.size


SEGMENTS = st.tuples(
    st.sampled_from([0xFE, *range(0xE1, 0xEE)]),
    st.lists(PIECES | st.just(FILES["grey"]), max_size=6).map(b"".join),
    st.integers(0, 3),
)


@pytest.mark.parametrize("name", JPEGS)
@given(st.lists(SEGMENTS, max_size=4), st.lists(PIECES).map(b"".join), st.floats(0, 1, exclude_max=True))
def test_other_programs_segments_change_no_pixel_and_hide_no_truncation(name, segments, trailer, share):
    """They may hold anything, such as markers or a whole thumbnail, and may follow fill bytes."""
    added = b"".join(
        b"\xff" * fill + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body for marker, body, fill in segments
    )
    data = SAMPLES[name][:2] + added + SAMPLES[name][2:]
    for settings in ({}, {"size": 8, "crop": "center"}):
        assert np.array_equal(decoded(data + trailer, **settings), decoded(SAMPLES[name], **settings))
    with pytest.raises(DataError):
        decoded(data[: int(len(data) * share)])
