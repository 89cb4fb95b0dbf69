"""Joins the data layers of one phase of a Caffe or SINGA job into a stream."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowlayers.data import Arrays
from flowlayers.data.combine import SideBySide
from flowlayers.data.source import Source
from flowlayers.errors import SettingError
from flowlayers.parsers import Image, Label, Mnist
from flowlayers.stream import Prefetch, Stream
from flowlayers.stream.stream import PREPROCESSING_VERSION
from flowlayers.tensor.shapes import Shape

MOST_PIXELS = 2**25
"""The largest image that a data layer may make. One is made as the file is read, to find the input's shape."""


@dataclass(frozen=True)
class Feed:
    """A data layer, as a source and its parsers. Each parser's `to` names one of the net's inputs."""

    name: str
    source: Source
    parsers: Sequence[Image | Mnist | Label]
    depth: int = 4


def stream_of(phase: str, feeds: Sequence[Feed], batches: int | None = None) -> Stream:
    """Returns one stream for all `feeds`. With `batches`, an epoch is that long, and the next carries on from it."""
    if not feeds:
        raise SettingError(f"the net has no data layer in the {phase} phase, so there is nothing to read")
    source, parsers = feeds[0].source, list(feeds[0].parsers)
    if len(feeds) > 1:
        if len({feed.source.settings for feed in feeds}) > 1:
            names = " and ".join(feed.name for feed in feeds)
            raise SettingError(f"{names}: data layers of one phase need the same batch size, shuffling and skip")
        source = SideBySide([feed.source for feed in feeds])
        parsers = [replace(p, field=f"{k}.{p.field}") for k, feed in enumerate(feeds) for p in feed.parsers]
    if batches is not None:
        source = source.with_settings(epoch_size=batches * source.settings.batch_size)
    # A parser that overwrites a record's field must come after the others that read it.
    parsers.sort(key=lambda parser: (parser.to in ("image", "label"), not isinstance(parser, Label)))
    stream: Stream = functools.reduce(operator.or_, parsers, Stream(source))
    return stream | Prefetch(feeds[0].depth)


def batch_shapes(feeds: Sequence[Feed]) -> dict[str, Shape]:
    """Returns the batch shape of each input, found by parsing the first record."""
    shapes = {}
    for feed in feeds:
        for parser in feed.parsers:
            for sides in (getattr(parser, "size", None), getattr(parser, "resize", None)):
                _check_pixels(feed.name, np.broadcast_to(sides or 0, 2).tolist())
            with (feed.source.subset([0], batch_size=1, random_skip=0) | parser).run(workers=1) as batches:
                (batch,) = batches
            shapes[str(parser.to)] = (feed.source.settings.batch_size, *batch[str(parser.to)].shape[1:])
    return shapes


def stand_in(shape: Shape) -> Source:
    """Returns a source of one black image, to use in place of a data set that is missing."""
    return Arrays({"image": np.zeros((1, *shape), np.uint8), "label": [0]})


def checked_stand_in(name: str, shape: Shape) -> Source:
    """Returns a `stand_in` for the data layer `name`, after checking that a shape from a file is not too large."""
    _check_pixels(name, shape[1:])
    return stand_in(shape)


def _check_pixels(name: str, sides: Sequence[int]) -> None:
    if math.prod(sides) > MOST_PIXELS:
        raise SettingError(
            f"{name}: images of {sides[0]}x{sides[1]} are too large; the limit is {MOST_PIXELS:,} pixels"
        )


def preprocessing_of(feeds: Sequence[Feed]) -> dict[str, Any]:
    """Returns the feeds' preprocessing in the form of `Model.preprocessing`."""
    fields: dict[str, Any] = {}
    for feed in feeds:
        fields |= stream_of("test", [feed]).preprocessing()["fields"]
    return {"version": PREPROCESSING_VERSION, "fields": fields}
