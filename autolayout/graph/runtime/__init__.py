"""From nodes to a program, once for each exact shape."""
