"""A program as plain data, and what builds one."""
