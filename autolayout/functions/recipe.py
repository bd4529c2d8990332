"""The recipe of a `dispatch` plan: which arguments to copy, and what the result looks like."""

import re
from dataclasses import dataclass, field

from autolayout.engine.plan import Choice
from autolayout.engine.recipes import write_choice
from autolayout.support.strides import Order


@dataclass(frozen=True)
class Output:
    """One tensor of a candidate's result."""

    dtype: str
    grad: bool
    shares: int  # The first output in the same memory, or one of the negative codes of `sharing`.
    gives: Order  # The order in which the candidate makes it.
    wants: Order | None  # The plain call's order, if a copy may restore that.


def needs_reordering(outputs: tuple[Output, ...] | None) -> bool:
    return any(output.wants not in (None, output.gives) for output in outputs or ())


@dataclass(frozen=True)
class Recipe:
    copies: dict[str, Order] = field(default_factory=dict)  # By the argument's name in the spec.
    outputs: tuple[Output, ...] | None = None
    required: bool = False  # The plain call cannot take these strides, so it is no fall-back.
    branches: bool = False  # The function's path may depend on its tensors' values.
    static_for: str | None = None  # The exact layouts that get a compilation of their own.
    peak_bytes: int | None = None  # Working memory under a limit, for arguments of...
    elements: tuple[int, ...] = ()  # ...these numbers of elements.
    # A run on copies that cannot be stopped, as one that draws, is for the values of this digest.
    draws_for: str | None = None
    path: dict[str, str] | None = None  # Any other keeps to this `Path`. Plans of 0.1.0 lack it.
    is_step: bool = False  # The call keeps state, so it runs once, and only by a whole capture.

    def __post_init__(self) -> None:
        orders = list(self.copies.values())
        for output in self.outputs or ():
            orders += output.gives, output.wants or output.gives
            if output.wants is not None and len(output.wants) != len(output.gives):
                raise ValueError("the orders of an output differ in rank")
        if any(sorted(order) != list(range(len(order))) for order in orders):
            raise ValueError("an order must name each dimension once")
        if not all(re.fullmatch("[0-9a-f]+", bits) for bits in (self.path or {}).values()):
            raise ValueError("a path must be hexadecimal")

    def choice(self, strategy: str) -> Choice:
        return write_choice(strategy, self)
