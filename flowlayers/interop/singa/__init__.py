"""SINGA's jobs and checkpoints."""
