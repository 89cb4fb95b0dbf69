"""Shapes."""

Shape = tuple[int, ...]

MOST_VALUES = 2**31 - 1
"""Kernels index an array with 32 bits."""
