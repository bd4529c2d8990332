"""The plans on this machine's disk."""
