"""What a `Fused` node computes. An operand is one of these, a `Place` or a number."""

from typing import Any, NamedTuple

import torch


class Apply(NamedTuple):
    """An operator of `layers.fused.arithmetic`, whose operands are converted to `given`."""

    name: str
    operands: tuple[Any, ...]
    given: torch.dtype
    dtype: torch.dtype


class Reduce(NamedTuple):
    name: str  # "sum", "mean", "amax" or "amin".
    operand: Any
    dims: tuple[int, ...]
    keeps_dims: bool


class Contract(NamedTuple):
    """A sum of products, with labels as in `einsum`."""

    operands: tuple[Any, Any]
    labels: tuple[str, str]
    result: str


class Roll(NamedTuple):
    operand: Any
    shifts: tuple[tuple[int, Any], ...]  # Each with its dimension first.


class Flip(NamedTuple):
    operand: Any
    dims: tuple[int, ...]


class Cat(NamedTuple):
    operands: tuple[Any, ...]
    dim: int
    is_stack: bool
