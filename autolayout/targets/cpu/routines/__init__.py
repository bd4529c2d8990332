"""Kernels for layers. Each header has a Python file that works out its parameters."""
