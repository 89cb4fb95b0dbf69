"""The tensor graph: its nodes and operations, NumPy notation that builds it, and its float64 interpreter."""
