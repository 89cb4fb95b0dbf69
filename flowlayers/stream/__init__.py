"""The trio runtime: stages, channels, order, position, buffers, statistics, and the bridge to plain `for` loops."""

from flowlayers.stream.batch import Batch
from flowlayers.stream.batches import AsyncBatches, Batches
from flowlayers.stream.pipeline import Prefetch
from flowlayers.stream.stream import Stream

__all__ = ["AsyncBatches", "Batch", "Batches", "Prefetch", "Stream"]
