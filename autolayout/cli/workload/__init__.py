"""Workload files: their cases, and the calls that these describe."""
