"""Initializers, for `fl.Parameter`."""

from flowlayers.layers.parameter import Constant, Gaussian, Msra, Uniform, Xavier

__all__ = ["Constant", "Gaussian", "Msra", "Uniform", "Xavier"]
