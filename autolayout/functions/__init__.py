"""`dispatch`: the effect probe, the layout strategies, compiling, and modules."""
