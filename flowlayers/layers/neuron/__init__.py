"""Layers that compute."""
