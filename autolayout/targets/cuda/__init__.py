"""CUDA and ROCm."""
