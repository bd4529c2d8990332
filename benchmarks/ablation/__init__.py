"""Whether each lowering, each candidate of an operator and each fusion earns its place."""
