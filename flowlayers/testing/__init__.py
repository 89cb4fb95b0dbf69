"""For testing layers of one's own: `check_layer`, and Hypothesis strategies for its inputs."""

from flowlayers.testing.check import check_layer
from flowlayers.testing.strategies import arrays, labels, shapes

__all__ = ["arrays", "check_layer", "labels", "shapes"]
