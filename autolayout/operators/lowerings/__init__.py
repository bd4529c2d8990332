"""Layers as schedules of kernels and library calls."""
