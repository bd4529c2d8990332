"""What to compute, for no device in particular."""
