"""Runs a captured graph from one planned arena, with its layers fused and their layouts chosen."""
