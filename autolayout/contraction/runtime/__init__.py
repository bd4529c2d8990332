"""What runs on every call of `einsum`, and what binds it."""
