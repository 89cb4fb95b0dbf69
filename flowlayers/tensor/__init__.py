"""The tensor graph: its nodes and operations, the NumPy notation that builds it, and its float64 interpreter."""

from flowlayers.tensor import functions  # noqa: F401  Importing it teaches tensors NumPy's functions.
