"""The part of a net that is exported: the layers that `Model.predict` runs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flowlayers.errors import ModelFileError
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.net.node import LayerNode
from flowlayers.net.recording import nodes_for


class NotExportable(Exception):
    """The target format cannot express a layer. The message, if any, says which setting is the cause."""


class InferenceGraph:
    def __init__(self, net: Net) -> None:
        self.net, self.shapes = net, net.shapes()
        self.nodes = nodes_for(net, "test", net.predictions)
        given = {name for node in self.nodes for name in (*node.inputs, *node.outputs)}
        self.inputs = [name for name in net.inputs if name in given]
        self.outputs = [name for name in net.predictions if name in given]
        if not self.nodes:
            raise ModelFileError("the net has no layer that runs when it predicts, so there is nothing to export")

    def translate(self, target: str, write: Callable[[LayerNode], None]) -> None:
        """Calls `write` for each node, and then raises one error that names all that were NotExportable."""
        failed = []
        for node in self.nodes:
            try:
                write(node)
            except NotExportable as error:
                failed.append(f"{node.name} ({' '.join([type(node.layer).__name__, *error.args])})")
        if failed:
            raise ModelFileError(f"these layers cannot be exported to {target}: {', '.join(failed)}")


def masked_parameters(model: Model) -> dict[str, np.ndarray]:
    """Returns the parameters, with zeros in the entries that a connection table leaves unused."""
    masks = {name: variable.slot.mask for name, variable in model.net.variables.items()}
    return {name: values if masks[name] is None else values * masks[name] for name, values in model.parameters.items()}
