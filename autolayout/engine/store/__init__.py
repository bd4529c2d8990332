"""Where plans are kept and how they travel."""
