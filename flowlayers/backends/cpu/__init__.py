"""The CPU back end: Numba kernels on explicit vectors, run by a team of threads outside the GIL."""
