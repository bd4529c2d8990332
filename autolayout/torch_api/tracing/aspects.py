"""What our own guards compare of a value. A saved capture needs these without Dynamo."""

from collections import defaultdict
from typing import Any


def zeros_in(value: Any) -> tuple[str, ...]:
    """With their signs, which Dynamo's `==` misses. It takes a tuple of numbers as a whole."""
    if type(value) is tuple:
        return tuple([zero for item in value for zero in zeros_in(item)])
    return (repr(value),) if type(value) is float and value == 0 else ()


def attribute_names(value: Any) -> tuple[str, ...]:
    return tuple(getattr(value, "__dict__", ()))


def has_defaults(value: Any) -> bool:
    return type(value) is defaultdict and bool(value)
