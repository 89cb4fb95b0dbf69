"""Runs a job's streams for one rank's model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from flowlayers.model.model import Model
from flowlayers.model.review import Review
from flowlayers.net.ranks import Ranks
from flowlayers.stream import Batch, Prefetch, Stream


class CutShort(Exception):
    """A signal came during an evaluation."""


def feeding(model: Model, stream: Stream) -> Stream:
    """This rank's share of the stream, with the device handed to its Prefetch so that copies overlap the computing."""
    ranks = model._store.ranks
    if ranks.size > 1:
        stream = stream.with_settings(rank=ranks.rank, world_size=ranks.size)
    prefetch = stream.prefetch or Prefetch()
    upload = prefetch.upload or model.device.uploader(model.net.inputs, prefetch.depth)
    return replace(stream, prefetch=replace(prefetch, upload=upload)) if upload else stream


def evaluate(
    model: Model,
    stream: Stream,
    phase: str,
    turn: int,
    workers: int | None,
    review: Review | None,
    stops: Callable[[], bool],
) -> dict[str, float]:
    """The metrics of a phase's `turn`-th evaluation. Raises CutShort on all ranks once one of them `stops`."""
    ranks: Ranks = model._store.ranks

    def filled(batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            records, stopping = zip(*ranks.gather((len(batch.records), stops())), strict=True)
            if any(stopping):
                raise CutShort
            if any(records):
                yield batch

    epoch = turn if stream.source.settings.epoch_size else 0
    with feeding(model, stream.for_evaluation()).epoch(epoch, workers=workers) as batches:
        return model._evaluate(filled(batches), phase, review)
