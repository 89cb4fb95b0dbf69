"""Layers that score a batch."""
