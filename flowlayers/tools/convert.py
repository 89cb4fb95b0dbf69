"""Rewrites a model in another format."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from flowlayers.errors import SettingError
from flowlayers.interop.reading import load_with_names
from flowlayers.interop.saving import format_for, save
from flowlayers.tools.normalisation import set_normalisation


def convert(
    source: Path,
    destination: Path,
    *,
    weights: Sequence[Path] = (),
    mean: str | None = None,
    scale: float | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Returns the files written. None that exists is replaced without `overwrite`."""
    targets = [
        destination,
        *([destination.with_suffix(".caffemodel")] if format_for(destination) == "caffe net" else []),
    ]
    for target in targets:
        if target.exists() and not overwrite:
            raise SettingError(f"{target} exists; choose another name, or replace it with --overwrite")
    model, names = load_with_names(source, weights, None, device="cpu", threads=1)
    set_normalisation(model, mean, scale)
    return save(model, destination, names=names)
