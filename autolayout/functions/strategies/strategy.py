"""What a strategy of `dispatch` is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from autolayout.engine.plan import Condition
from autolayout.functions.callee import CallSpec
from autolayout.functions.effects.findings import Findings
from autolayout.functions.recipe import Output, Recipe, needs_reordering
from autolayout.functions.runtime.guard import Route
from autolayout.torch_api.dynamo import is_compiler_failure


@dataclass(frozen=True)
class Evidence:
    """What tuning knows when it asks a strategy for candidates."""

    findings: Findings
    effort: str
    needs_grad: bool
    best_seconds: float
    hint: Recipe | None  # Another machine's winner, if that was of this strategy.


@dataclass(frozen=True)
class Proposal:
    """A candidate, before it has run. With a `refusal` it is only listed."""

    name: str
    recipe: Recipe = field(default_factory=Recipe)
    refusal: str | None = None
    condition: Condition | None = None  # If the refusal may pass.


@dataclass(frozen=True)
class Strategy:
    name: str
    propose: Callable[[CallSpec, Evidence], Iterable[Proposal]]
    # Makes a recipe runnable, in tuning and from a plan alike, or raises `UnfitPlanError`.
    bind: Callable[[CallSpec, Recipe], Route]
    compiles: bool = False
    copies: bool = False  # It runs the function itself, on copies of arguments.
    tunes: bool = False  # It runs the function itself, and tunes its operators as they come.
    is_own: bool = False  # It runs other code of the user's, whose effects are unknown.

    def needs_guard(self, outputs: tuple[Output, ...] | None) -> bool:
        """A graph's results have the strides of torch's fake kernels, and those may be wrong."""
        return needs_reordering(outputs) if self.tunes else self.name != "native"

    def may_repeat(self, recipe: Recipe, error: Exception | None) -> bool:
        """Whether a run that has gone wrong is known to have had no effect in Python.

        Compiled code keeps to what was checked unless values steer it.
        """
        if self.compiles and error is not None:
            return not recipe.branches or is_compiler_failure(error)
        return self.is_own
