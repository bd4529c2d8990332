"""What runs when a dispatched call has no plan."""
