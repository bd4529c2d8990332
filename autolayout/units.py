"""Memory limits as people write them, and bytes and seconds as people read them."""

import functools
import math
import numbers
import re
from dataclasses import dataclass

_PREFIXES = "kmgtp"
_LIMIT = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:(%)|([kmgtp])(i?)b?|b|bytes)?")
_FORMS = 'a number of bytes, or a string such as "2GiB", "500 MB", "80%" or "none"'


@dataclass(frozen=True)
class MemoryLimit:
    """A number of bytes, a share of the free memory, or, with neither, no limit."""

    nbytes: int | None = None
    share: float | None = None

    def __str__(self) -> str:
        if self.share is not None:
            return f"{self.share * 100:g}%"
        return "none" if self.nbytes is None else str(self.nbytes)


DEFAULT_LIMIT = MemoryLimit(share=0.9)


def parse_limit(value: object, what: str = "memory_limit") -> MemoryLimit:
    """Read a memory limit. `what` names the argument or variable in an error."""
    if isinstance(value, MemoryLimit):
        return value
    if isinstance(value, str):
        return _parse_text(value, what)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be {_FORMS}, not {value!r}")
    return _from_number(float(value), what)


@functools.lru_cache(maxsize=256)
def _parse_text(value: str, what: str) -> MemoryLimit:
    text = value.strip().lower()
    if text == "none":
        return MemoryLimit()
    match = _LIMIT.fullmatch(text)
    if match is None:
        raise ValueError(f"{what} must be {_FORMS}, not {value!r}")
    digits, percent, prefix, binary = match.groups()
    number = float(digits)
    if percent:
        if not 0 < number <= 100:
            raise ValueError(f"{what}={value!r}: a share must be above 0% and at most 100%")
        return MemoryLimit(share=number / 100)
    if prefix:
        number *= (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1)
    return _from_number(number, what)


def _from_number(number: float, what: str) -> MemoryLimit:
    if number == math.inf:
        return MemoryLimit()
    if not number > 1:
        share = f"{number * 100:g}%" if 0 < number <= 1 else "80%"
        raise ValueError(
            f"{what}={number:g} would be a number of bytes; "
            f'for a share of the free memory write "{share}", and for no limit "none"'
        )
    return MemoryLimit(nbytes=int(number))


def format_bytes(nbytes: float) -> str:
    """`1536` as `1.5 KiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(nbytes) < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"


def format_seconds(seconds: float) -> str:
    """`0.0015` as `1.5 ms`."""
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
