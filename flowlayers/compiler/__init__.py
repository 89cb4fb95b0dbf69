"""The passes from a tensor graph to a list of kernels with their places in memory."""
