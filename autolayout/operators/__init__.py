"""Tunes torch's own operators, beneath autograd, in code that has never heard of us."""
