"""Elementwise operators, views and sums, fused into one loop nest."""
