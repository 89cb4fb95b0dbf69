"""Runs streams: concurrent trio stages that read, parse and prefetch batches in a repeatable order."""

from flowlayers.stream.batch import Batch
from flowlayers.stream.batches import AsyncBatches, Batches
from flowlayers.stream.pipeline import Prefetch
from flowlayers.stream.stream import Stream

__all__ = ["AsyncBatches", "Batch", "Batches", "Prefetch", "Stream"]
