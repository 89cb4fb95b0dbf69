"""Which files of a folder or an archive are data."""

from flowlayers.wire.images import SUFFIXES

_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or is one that a file manager leaves behind."""
    return name.startswith(".") or name.lower() in _LITTER


def is_image_name(name: str) -> bool:
    """Whether a file's name ends as an image's does, in either case."""
    return "." in name and name.rpartition(".")[2].lower() in SUFFIXES
