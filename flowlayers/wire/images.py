"""Image files, told by their first bytes and never by their names."""

import re

SUFFIXES = frozenset({"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm"})
_SIGNATURES = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM)|(?P<gif>GIF8[79]a)"
    rb"|(?P<tiff>II\*\x00|MM\x00\*)|(?P<ppm>P[1-6]\s)",
    re.DOTALL,
)


def image_format(data: bytes) -> str | None:
    """The usual suffix of the image format that `data` starts as, if any."""
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None
