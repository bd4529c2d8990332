"""Sizes that a capture has left open, and their values in one call."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.torch_api.dynamo import expression_of

_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@dataclass(frozen=True)
class Open:
    expression: Any  # Of SymPy.
    kind: type


def number_of(value: Any) -> Any:
    """A traced number as an `Open`, or as a plain one if it is known."""
    kind = _KINDS.get(type(value))
    if kind is None:
        return value
    expression = expression_of(value)
    return Open(expression, kind) if expression.free_symbols else kind(expression)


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
    def __init__(self, symbols: dict[Any, Any]) -> None:
        self._symbols = symbols
        self._known: dict[Any, Any] = dict(symbols)

    def value(self, number: Any) -> Any:
        if type(number) is not Open:
            return number
        if (expression := number.expression) not in self._known:
            self._known[expression] = expression.xreplace(self._symbols)
        found = self._known[expression] = number.kind(self._known[expression])
        return found

    def values(self, numbers: tuple[Any, ...]) -> tuple[int, ...]:
        return tuple([x if type(x) is int else self.value(x) for x in numbers])
