"""Arithmetic on labels and sizes: paths, costs and splits."""
