"""Rewrites a model in another format."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from flowlayers.files import refuse_existing
from flowlayers.interop.formats import files_replaced, load_with_names, save
from flowlayers.tools.normalisation import set_normalisation


def convert(
    source: Path,
    destination: Path,
    *,
    weights: Sequence[Path] = (),
    mean: str | None = None,
    scale: float | None = None,
    uint8: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Converts a model, and returns the files written. Existing files are replaced only with `overwrite`."""
    for target in files_replaced(destination):
        refuse_existing(target, overwrite)
    model, names = load_with_names(source, weights, None, device="cpu", threads=1)
    set_normalisation(model, mean, scale)
    return save(model, destination, names=names, uint8=uint8)
