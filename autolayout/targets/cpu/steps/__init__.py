"""The lowerings whose operations are C++ kernels."""
