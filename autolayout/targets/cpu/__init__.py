"""The CPU: kernels in C++, and oneDNN and MKL."""
