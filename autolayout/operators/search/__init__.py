"""What runs when an operator has no plan."""
