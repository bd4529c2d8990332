"""What a front end tells the dispatcher about one call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch

from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import NATIVE, Choice, Condition, Decision, Passing
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.hardware.devices import backend_for
from autolayout.support.tables import BoundedTable

Bound = TypeVar("Bound")
Recipe = TypeVar("Recipe")

# By the kind of call and the identity of a choice, which the entry keeps alive.
_recipes: BoundedTable[tuple[Choice, Any]] = BoundedTable(4096)


class Call(ABC, Generic[Bound, Recipe]):
    """One call of an einsum, a function, an operator or a graph, whose signature is new."""

    spec: ArgumentSpec
    device: torch.device  # Where it computes.
    may_compile: bool  # The effort is above "quick", or `strategies` asks for it.
    allowed: int | None  # The working memory that it may take, in bytes.
    max_tunings = 1024  # Per function and process.
    is_inner = False  # It is part of a dispatched call, and only that one is counted.

    @abstractmethod
    def parse(self, choice: Choice) -> Recipe:
        """Validate its recipe. Raises `UnknownNameError` if a later release wrote it."""

    @abstractmethod
    def bind(self, choice: Choice) -> Bound:
        """Make a choice runnable for this exact call, or raise `UnfitPlanError`."""

    @abstractmethod
    def tune(self, effort: str, hints: Sequence[Choice], nearby: Nearby) -> Decision:
        """Race the candidates or, given hints, those and the plain call only."""

    @abstractmethod
    def tuning_seconds(self, effort: str, call_seconds: float, nearby: Nearby) -> float:
        """About how long `tune` would take."""

    @abstractmethod
    def has_compiler(self) -> bool:
        """Whether the compiler that its candidates need works now."""

    def read(self, choice: Choice) -> Recipe:
        """Parse a choice once. It belongs to one spec, and so suits all sizes of that."""
        key = type(self), id(choice)
        return (_recipes.get(key) or _recipes.remember(key, (choice, self.parse(choice))))[1]

    def default(self) -> Choice:
        """The choice for a call without a plan. It must bind."""
        return NATIVE

    def adapted(self, choice: Choice) -> Choice:
        """The choice of a CPU with other vector instructions, made to suit this one."""
        return choice

    def compiles(self, choice: Choice) -> bool:
        """Whether it needs a compiler, and so has the plan's fall-back in reserve."""
        return choice.recipe.get("compiled") is True

    def timing_obstacle(self) -> str | None:
        """Why this call cannot be timed now, if so."""
        return backend_for(self.device).timing_obstacle()

    def is_gone(self, condition: Condition) -> bool:
        """Whether a condition of a provisional plan may have passed."""
        if condition.kind is Passing.MEMORY:
            return self.allowed is None or self.allowed >= (condition.nbytes or 0)
        if condition.kind is Passing.COMPILER:
            return self.may_compile and self.has_compiler()
        return condition.kind is Passing.STATE  # Only watching another call can tell.
