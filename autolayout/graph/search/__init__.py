"""What runs when a graph has no plan."""
