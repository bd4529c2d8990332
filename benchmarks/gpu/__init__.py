"""The tests and benchmarks that need a GPU."""
