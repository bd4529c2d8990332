"""A package, so that another distribution's top-level `tests` cannot hide this one."""
