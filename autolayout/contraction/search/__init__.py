"""What runs when a contraction has no plan."""
