"""PBM, PGM and PPM files, whose header states their largest value."""

import re

from flowlayers.errors import DataError
from flowlayers.parsers.opencv import decode_unchanged
from flowlayers.parsers.samples import Samples

_NUMBER = rb"(?:\s|#[^\r\n]*+)++(\d{1,9})"
_BITMAP = re.compile(rb"P[14]" + _NUMBER * 2 + rb"(?:#[^\r\n]*+)?\s")
_LEVELS = re.compile(rb"P[2356]" + _NUMBER * 3 + rb"(?:#[^\r\n]*+)?\s")


def describe(data: bytes) -> tuple[int, int]:
    """The height and the width."""
    match = _header(data)
    return int(match[2]), int(match[1])


def read(data: bytes) -> Samples:
    """The stored numbers. A bitmap gives 0 for black and 255 for white."""
    match = _header(data)
    kind, width, height, body = data[:2], int(match[1]), int(match[2]), data[match.end() :]
    largest = 255 if match.re is _BITMAP else int(match[3])
    if not 0 < largest < 1 << 16:
        raise DataError(f"is a corrupt PNM file: its largest value must be from 1 to 65535, but is {largest}")
    row = -(-width // 8) if kind == b"P4" else width * (3 if kind == b"P6" else 1) * (2 if largest > 255 else 1)
    if match[0].endswith(b"\r") and body.startswith(b"\n") and len(body) > row * height:
        body = body[1:]  # the header was written with Windows line ends
    # OpenCV scales some kinds by their largest value and not others; it leaves all alone if that is the type's own.
    full = b"" if match.re is _BITMAP else b"65535\n" if largest > 255 else b"255\n"
    end = b"\n" if kind in (b"P1", b"P2", b"P3") else b""  # OpenCV needs something after the last number
    values = decode_unchanged(b"%b\n%d %d\n%b%b%b" % (kind, width, height, full, body, end), "pnm")
    return Samples(values, "rgb" if values.shape[2] == 3 else "grey", largest)


def _header(data: bytes) -> re.Match[bytes]:
    if not (match := _BITMAP.match(data) or _LEVELS.match(data)):
        raise DataError("is a truncated or corrupt PNM file")
    return match
