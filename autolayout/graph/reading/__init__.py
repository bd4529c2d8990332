"""From an FX graph to our own nodes, once for each capture."""
