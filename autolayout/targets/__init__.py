"""Runs programs. Each kind of device has a target, which adds kernels of its own."""
