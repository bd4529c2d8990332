"""An elementwise operator on integers and booleans, such as those that make a mask."""

from typing import NamedTuple

import torch

from autolayout.program.windows import Window

DTYPES = torch.bool, torch.int64
OPERATORS = ("add", "sub", "mul", "and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge", "take")


class Integers(NamedTuple):
    """`first` and `second` have the result's shape.

    Without `first`, it is each element's position times `step`. Without `second`, it is `number`.
    """

    name: str
    out: Window  # A dense form. It may be in float32 too.
    first: Window | None
    second: Window | None = None
    number: int = 0
    step: int = 0
    floats: tuple[float, float] | None = None  # In float32, these stand for true and false.
    # For "take", the operands are indices, each with its limit and its stride in the table. That
    # has the result's shape too, and shows the elements at the indices 0.
    table: Window | None = None
    axes: tuple[tuple[int, int], ...] = ()
