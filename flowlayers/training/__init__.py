"""`Job`: the training loop, the run's folder, and checkpoints."""
