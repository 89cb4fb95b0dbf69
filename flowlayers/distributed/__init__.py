"""Training on several ranks: placing layers, rewiring the net, and MPI."""
