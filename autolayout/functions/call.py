"""A `dispatch` call as the shared dispatcher sees it.

What only tuning and memory limits need is imported when they do, so that a run from stored plans
starts fast.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from autolayout.errors import UnfitPlanError
from autolayout.functions.effects.facts import Study, learn_wiring, study_of
from autolayout.functions.invocation import Invocation, Made
from autolayout.functions.options import STRATEGY_NAMES, Function
from autolayout.functions.recipe import Output, Recipe
from autolayout.functions.runtime import required_copies
from autolayout.functions.runtime.guard import (
    CopyStep,
    GuardedRun,
    Objection,
    Route,
    copy_objection,
    copy_steps,
)
from autolayout.functions.strategies import LAYOUT_STRATEGIES, compiled
from autolayout.functions.target import Described, Target
from autolayout.hardware.devices import Backend, backend_for
from autolayout.plan import Choice, Condition, Decision
from autolayout.provisional import has_room, short_of_memory
from autolayout.settings import Settings
from autolayout.units import format_bytes

Drop = Callable[[str, Exception | None], None]

# The plain call without a plan. It is told from a stored `native` by identity.
_UNPLANNED = Choice("native")


class FunctionCall:
    max_tunings = 32

    def __init__(
        self, target: Target, call: Invocation, described: Described, settings: Settings, drop: Drop
    ) -> None:
        self.spec = described.spec
        self.names_compiled = target.options.names("compiled")
        self.made: Made | None = None
        self._target = target
        self._call = call
        self._described = described
        self._drop = drop
        self._compiles = self.names_compiled or settings.effort != "quick"
        self._off = settings.mode == "off"
        self._backend = backend_for(described.device)
        self._just_tuned = False
        limit = target.options.memory_limit or (None if self._off else settings.memory_limit)
        self.allowed = None if limit is None else self._backend.allowed_bytes(limit)

    def timing_obstacle(self) -> str | None:
        return self._backend.timing_obstacle()

    def default(self) -> Choice:
        return _UNPLANNED

    def tune(self, effort: str, hints: Sequence[Choice]) -> Decision:
        from autolayout.functions.search.tuner import Tuner

        tuner = Tuner(self._target, self._call, self._described, self.allowed)
        decision = tuner.decide(effort, hints)
        self.made, self._just_tuned = tuner.made, True
        # Only a number of bytes among the options is part of the spec.
        own = self._target.options.memory_limit
        if self.allowed is None or (own is not None and own.share is None):
            return decision
        return decision.under(*short_of_memory(tuner.wanted_bytes, self.allowed))

    def is_gone(self, condition: Condition) -> bool:
        if condition.kind == "memory":
            return has_room(condition, self.allowed)
        if condition.kind == "compiler":
            return self._compiles and compiled.works(self._target, self._described.device)
        return condition.kind == "state"  # Only watching another call can tell.

    def understands(self, choice: Choice) -> bool:
        known = (*STRATEGY_NAMES, *self._target.implementations)
        return choice.strategy in known and not Recipe.has_unknown_fields(choice.recipe)

    def bind(self, choice: Choice) -> Function:
        target = self._target
        if choice is _UNPLANNED:
            if self.allowed is not None and self._described.opaque is None:
                _require_fit(target, self._call, self._backend, self.allowed, "it has no plan")
            return target.function if self._off else required_copies.Unplanned(target)
        recipe = Recipe.read(choice.recipe)
        if recipe.required and choice.strategy == "contiguous":
            return required_copies.on_copies(target)
        function = self._function(choice.strategy, recipe)
        steps = copy_steps(self._call, self._described.arguments.tensors, recipe.copies)
        if self.allowed is not None and not self._just_tuned and self._described.opaque is None:
            self._check_memory(choice.strategy, function, recipe, self.allowed)
        if choice.strategy == "native":
            return function
        if recipe.outputs is None:
            raise UnfitPlanError("it does not describe the result")
        route = self._route(choice.strategy, function, steps, recipe, recipe.outputs)
        plain = target.function
        if self.allowed is not None:
            plain = _within_limit(target, self._backend, self.allowed)
        bindings = target.survey.bindings
        return GuardedRun(route, plain, self._drop, bindings, self._backend, recipe.branches)

    def _route(
        self,
        strategy: str,
        function: Function,
        steps: tuple[CopyStep, ...],
        recipe: Recipe,
        outputs: tuple[Output, ...],
    ) -> Route:
        """Add the guards that no recipe holds, so that they cover the plans of any release."""
        target, described = self._target, self._described
        study = study_of(target, self._call, described)
        objection: Objection | None = None
        if steps:
            objection = copy_objection(target, study, steps, recipe.branches, recipe.draws_for)
        elif isinstance(function, compiled.Compiled) and strategy == "compiled":
            checked = compiled.names_values(recipe.static_for)
            if not (checked or self._plain_fits()):
                function = compiled.for_any_values(target, study, described, recipe.static_for)
            elif not (checked or self.names_compiled) and (unsafe := self._unsafe(study)):
                return Route(function, steps, outputs, True, lambda call: unsafe)
            else:
                objection = compiled.objection(target, study, function, recipe.static_for)
        needs_grad = any(output.grad for output in outputs)
        may_rehearse = not self._backend.is_capturing()
        if needs_grad and study.wiring is None and may_rehearse and self._plain_fits():
            self.made = learn_wiring(study, target, self._call, self._backend)
        if study.wiring is not None and len(study.wiring.marks) != len(outputs):
            study.wiring = None  # It is that of another path through the function.
        wiring = study.wiring if needs_grad else None
        draws = bool(recipe.draws_for)
        return Route(function, steps, outputs, strategy == "compiled", objection, wiring, draws)

    def _unsafe(self, study: Study) -> str | None:
        """Why the function would not be compiled unasked today. It is rehearsed to find out."""
        from autolayout.functions.effects.probe import Probe

        if not study.probed:
            probe = Probe(self._target.function, self._call, self._backend, rehearsal=True)
            try:
                probe.run(self._target.function)
            finally:
                probe.undo()
            study.unsafe, study.probed = compiled.may_drop_errors(probe.findings), True
        return study.unsafe

    def _plain_fits(self) -> bool:
        if self.allowed is None:
            return True
        from autolayout.functions.search.shrinking import plain_need

        need = plain_need(self._target, self._call, self._backend, self.allowed)
        return need is None or need <= self.allowed

    def _function(self, strategy: str, recipe: Recipe) -> Function:
        target, options = self._target, self._target.options
        if strategy == "native":
            return target.function
        if strategy in options.implementations:
            return target.implementations[strategy]
        if not options.allows(strategy) or strategy not in (*LAYOUT_STRATEGIES, "compiled"):
            raise UnfitPlanError(f"its strategy {strategy!r} is not one of this call's")
        if strategy != "compiled":
            return target.function
        if reason := compiled.unavailable(target, self._described.device):
            raise UnfitPlanError(reason)
        return compiled.variant(target, self._described, recipe.static_for)

    def _check_memory(
        self, strategy: str, function: Function, recipe: Recipe, allowed: int
    ) -> None:
        """A plan holds for its bucket, in which this call may be the larger one."""
        from autolayout.functions.effects import footprint

        tensors = self._described.arguments.tensors
        need = None
        if recipe.peak_bytes is not None and len(recipe.elements) == len(tensors):
            pairs = zip(tensors.values(), recipe.elements, strict=True)
            growth = math.prod(max(t.numel() / max(count, 1), 1) for t, count in pairs)
            need = int(recipe.peak_bytes * growth)
            if need <= allowed and (growth == 1 or strategy == "compiled"):
                return
        if strategy != "compiled" or need is None:
            # Compiled code needs no more than the plain call, which stands in for it here.
            eager = self._target.function if strategy == "compiled" else function
            predicted = footprint.predict(eager, self._call)
            if predicted is not None:
                need = predicted + sum(tensors[name].nbytes for name in recipe.copies)
        if need is not None and need > allowed:
            raise UnfitPlanError(f"it does not fit the memory limit of {format_bytes(allowed)}")


def _require_fit(
    target: Target, call: Invocation, backend: Backend, allowed: int, why: str
) -> None:
    from autolayout.functions.search.shrinking import does_not_fit, plain_need

    need = plain_need(target, call, backend, allowed)
    if need is not None and need > allowed:
        raise does_not_fit(target, need, allowed, why)


def _within_limit(target: Target, backend: Backend, allowed: int) -> Function:
    """The plain call, for a plan to fall back on, but never beyond the limit."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        call = Invocation(args, kwargs)
        _require_fit(target, call, backend, allowed, "its plan failed for these inputs")
        return call.apply(target.function)

    return plain
