"""What runs on every call of a tuned operator."""
