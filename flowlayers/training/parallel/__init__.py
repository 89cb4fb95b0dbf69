"""Training on several ranks: under MPI, or taking turns in one process."""
