"""Builds and loads C++ kernels."""
