"""The net as users hold it."""

from __future__ import annotations

from flowlayers.layers import validation
from flowlayers.model.summary import summarize, summarize_parts
from flowlayers.net.topology import Topology


class Net(Topology):
    """Everything that `outputs` depend on, named and checked. A net holds no values; a Model does.

    A layer with no name is named for its class and numbered: `convolution1`. A second call of a named layer is
    `<name>_2`. A value has the name of its layer, and `<name>:0` and so on where the layer gives several.
    `partition_dim` is that of the layers which do not state their own.
    """

    def summary(self, batch_size: int | None = None, *, ranks: int = 1) -> str:
        """A table of shapes, parameters and operations, and the memory that a batch takes.

        For several `ranks`, it shows the net as it is rewired for them, and the bytes that cross between them.
        """
        size = batch_size or max(source.batch_size for source in self.inputs.values())
        return summarize(self, size) if validation.whole("ranks", ranks) == 1 else summarize_parts(self, size, ranks)
