"""What a function does besides computing its result."""
