"""What runs on every call whose plan is not the plain call."""
