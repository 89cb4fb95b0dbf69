"""A job as it runs: its loop, its folder, its checkpoints, and what it tells."""
