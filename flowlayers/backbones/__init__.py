"""Pretrained image models: their files, and a file for each family that wires it from the public layers."""
