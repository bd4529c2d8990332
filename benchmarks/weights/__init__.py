"""Weights that are read in place, in float32 and in 16 bits."""
