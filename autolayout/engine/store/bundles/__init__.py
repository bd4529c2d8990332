"""Plans in JSON files, which travel between machines."""
