"""Compressed archives, told by their first bytes or by their names."""

import re
from collections.abc import Collection

SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".zip")
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ)|(?P<zstd>\x28\xb5\x2f\xfd)"
    rb"|(?P<zip>PK\x03\x04|PK\x05\x06)"
)


def compression_of(head: bytes) -> str | None:
    """The name of the compressed format that a file starts as, if any."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def compressed_among(names: Collection[str]) -> list[str]:
    """The compressed archives among a folder's files, less those whose unpacked tar lies beside them."""
    tars = {name[: -len(".tar")] for name in names if name.lower().endswith(".tar")}
    stems = {name: name[: -len(suffix)] for name in names for suffix in SUFFIXES if name.lower().endswith(suffix)}
    return sorted(name for name, stem in stems.items() if stem not in tars)
