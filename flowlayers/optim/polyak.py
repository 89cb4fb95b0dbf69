"""Polyak averaging."""

from dataclasses import dataclass

from flowlayers.checks import whole


@dataclass(frozen=True)
class Polyak:
    """Evaluations and the final model use the mean of the last `size` sets of weights, taken `every` steps apart.

    Training itself goes on from the live weights.
    """

    size: int
    every: int = 1

    def __post_init__(self) -> None:
        whole("Polyak: size", self.size)
        whole("Polyak: every", self.every)
