"""Enums whose members are strings."""

from enum import Enum


class Word(str, Enum):
    """A member equals its value, and prints and serialises as it, on every version of Python."""

    __str__ = str.__str__
    __repr__ = str.__repr__
    __format__ = str.__format__  # type: ignore[assignment]
