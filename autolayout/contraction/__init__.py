"""`einsum`: a small compiler for tensor contractions."""
