"""The recipe of an operator's plan."""

from dataclasses import dataclass, field, replace
from typing import Any

from autolayout.engine.plan import Choice
from autolayout.engine.recipes import write_choice
from autolayout.support.strides import Order


@dataclass(frozen=True)
class Recipe:
    compiled: bool = False
    order: Order = ()  # Into which arguments are copied.
    axis: int = 0  # Where the axis is moved to: 0 or -1.
    size: int = 0  # Of Winograd's tile, or the rows that MKL packs for.
    contraction: Choice | None = None  # An einsum plan.
    results: tuple[Order | None, ...] = ()  # The plain call's orders.
    # If it is compiled: the arguments that it was tuned on, from which its kernels follow.
    tuned_on: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        orders = [self.order, *filter(None, self.results)]
        if any(sorted(order) != list(range(len(order))) for order in orders):
            raise ValueError("an order must name each dimension once")

    def choice(self, strategy: str) -> Choice:
        return write_choice(strategy, self)

    def as_proposed(self) -> "Recipe":
        return replace(self, results=(), tuned_on={})

    def label(self, strategy: str) -> str:
        """A candidate's name, such as `relayout(0,2,3,1; compiled)`."""
        parts = [",".join(map(str, self.order)), str(self.size or ""), "last" * bool(self.axis)]
        text = "; ".join(
            filter(None, [*parts, "compiled" * (self.compiled and strategy in _EITHER_WAY)])
        )
        return f"{strategy}({text})" if text else strategy


_EITHER_WAY = ("relayout", "moved_axis", "blocked", "einsum")
