"""Sizes that a capture has left open, and their values in one call."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.program.symbolic import Symbol, one_step
from autolayout.support.lazy import lazy
from autolayout.torch_api.dynamo import expression_of

_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_FUNCTIONS = {"math": math, "torch": torch} | {
    x.__name__: x for x in (min, max, abs, round, int, float)
}
_NAME = re.compile(r"(?<![\w.])(?!(?:and|or|not|if|else|True|False)\b)[A-Za-z_]\w*")
# What a `Symbol` can do.
_ARITHMETIC = re.compile(r"(s?\d+(?!\d)|//|\*\*\d+(?!\d)|\*(?!\*)|[-+%() ])+")


@dataclass(frozen=True)
class Open:
    """A number that follows from the sizes of a call. Equal formulas have equal texts."""

    text: str  # In Python, such as `(s0 - 1) // 2 + 1`.
    kind: type

    @property
    def symbols(self) -> frozenset[str]:
        return _symbols_in(self.text)


@functools.lru_cache(maxsize=4096)
def _symbols_in(text: str) -> frozenset[str]:
    return frozenset(_NAME.findall(text)) - _FUNCTIONS.keys()


def number_of(value: Any) -> Any:
    """A traced number as an `Open`, or as a plain one if it is known."""
    kind = _KINDS.get(type(value))
    if kind is None:
        return value
    expression = expression_of(value)
    return Open(expression, kind) if type(expression) is str else kind(expression)


def is_number(value: Any) -> bool:
    return type(value) in (*_KINDS, *_KINDS.values())


class Form(NamedTuple):
    """How a tensor lay as it was captured."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, fake: Tensor) -> "Form":
        return cls(
            tuple(map(number_of, fake.shape)), tuple(map(number_of, fake.stride())), fake.dtype
        )

    def is_fixed(self) -> bool:
        return all(type(size) is int for size in self.shape + self.strides)


class Sizes:
    """The value of each symbol. On a tape, they are `Symbol`s."""

    def __init__(self, symbols: dict[str, Any]) -> None:
        self._symbols = symbols
        self.are_symbols = Symbol in map(type, symbols.values())
        self._known: dict[Open, Any] = {}

    def value(self, number: Any) -> Any:
        if type(number) is not Open:
            return number
        if (found := self._known.get(number)) is None:
            given = {name: self._symbols[name] for name in sorted(number.symbols)}
            if number.kind is int and _ARITHMETIC.fullmatch(number.text):
                found = _evaluated(number.text, given)
            else:
                found = _converted(number.text, number.kind, given)
            is_truth = number.kind is bool and type(found) is Symbol
            found = self._known[number] = bool(found) if is_truth else found
        return found

    @lazy
    def rounded(self) -> "Sizes":
        """Each within a fifth of ours. Choices that follow these are few, and so are templates."""
        return Sizes(
            {x: _rounded(n) if isinstance(n, int | Symbol) else n for x, n in self._symbols.items()}
        )

    def values(self, numbers: tuple[Any, ...]) -> tuple[int, ...]:
        return tuple([x if type(x) is int else self.value(x) for x in numbers])


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> Any:
    return compile(text, "<size>", "eval")


def _evaluated(text: str, symbols: dict[str, Any]) -> Any:
    return eval(_compiled(text), _FUNCTIONS | symbols)


@one_step
def _converted(text: str, kind: type, symbols: dict[str, Any]) -> Any:
    return kind(_evaluated(text, symbols))


@one_step
def _rounded(size: Any) -> int:
    """
    >>> [_rounded(size) for size in (2, 3, 182, 255, 256)]
    [2, 3, 215, 215, 304]
    """
    return round(2 ** (((size * size).bit_length() - 0.5) / 2)) if size > 8 else size
