"""The data layers of one phase, as one stream."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowlayers.data import Arrays
from flowlayers.data.combine import Abreast
from flowlayers.data.source import Source
from flowlayers.errors import SettingError
from flowlayers.kernels.views import Shape
from flowlayers.parsers import Image, Label, Mnist
from flowlayers.stream import Prefetch, Stream
from flowlayers.stream.stream import PREPROCESSING_VERSION


@dataclass(frozen=True)
class Feed:
    """A data layer. Each parser writes `to` one of the net's inputs."""

    name: str
    source: Source
    parsers: Sequence[Image | Mnist | Label]
    depth: int = 4


def stream_of(phase: str, feeds: Sequence[Feed], batches: int | None = None) -> Stream:
    """With `batches`, an epoch is that many, and the next carries on from there."""
    if not feeds:
        raise SettingError(f"the net has no data layer in the {phase} phase, so there is nothing to read")
    source, parsers = feeds[0].source, list(feeds[0].parsers)
    if len(feeds) > 1:
        if len({feed.source.settings for feed in feeds}) > 1:
            names = " and ".join(feed.name for feed in feeds)
            raise SettingError(f"{names}: data layers of one phase need the same batch size, shuffling and skip")
        source = Abreast([feed.source for feed in feeds])
        parsers = [replace(p, field=f"{k}.{p.field}") for k, feed in enumerate(feeds) for p in feed.parsers]
    if batches is not None:
        source = source.with_settings(epoch_size=batches * source.settings.batch_size)
    # One that overwrites a record's field must wait for the others that read it.
    parsers.sort(key=lambda parser: (parser.to in ("image", "label"), not isinstance(parser, Label)))
    stream: Stream = functools.reduce(operator.or_, parsers, Stream(source))
    return stream | Prefetch(feeds[0].depth)


def batch_shapes(feeds: Sequence[Feed]) -> dict[str, Shape]:
    """The shape of each input, from the first record."""
    shapes = {}
    for feed in feeds:
        for parser in feed.parsers:
            with (feed.source.subset([0], batch_size=1, random_skip=0) | parser).run(workers=1) as batches:
                (batch,) = batches
            shapes[str(parser.to)] = (feed.source.settings.batch_size, *batch[str(parser.to)].shape[1:])
    return shapes


def stand_in(shape: Shape) -> Source:
    """One black image, in place of a data set that is not there."""
    return Arrays({"image": np.zeros((1, *shape), np.uint8), "label": [0]})


def described(feeds: Sequence[Feed]) -> dict[str, Any]:
    """The preprocessing of the feeds, in the form that a model keeps."""
    fields: dict[str, Any] = {}
    for feed in feeds:
        fields |= stream_of("test", [feed]).preprocessing()["fields"]
    return {"version": PREPROCESSING_VERSION, "fields": fields}
