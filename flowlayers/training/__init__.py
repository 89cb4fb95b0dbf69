"""The compute stage: models, optimizers, jobs and their files."""
