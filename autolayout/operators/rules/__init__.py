"""The strategies that several operators share."""
