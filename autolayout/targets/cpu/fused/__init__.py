"""The CPU's kernels for fused loop nests, whose source is generated."""
