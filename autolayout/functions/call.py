"""A `dispatch` call as the shared dispatcher sees it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from autolayout.engine.call import Call
from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import Choice, Decision, Status, Trial
from autolayout.engine.provisional import short_of_memory
from autolayout.engine.recipes import parse_recipe
from autolayout.errors import UnfitPlanError, UnknownNameError
from autolayout.functions.callee import Callee, CallSpec
from autolayout.functions.effects.facts import facts_of, learn_graph
from autolayout.functions.effects.footprint import working_bytes
from autolayout.functions.effects.output_graph import OutputGraph
from autolayout.functions.effects.watch import PROFILED, is_profiled
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.recipe import Output, Recipe
from autolayout.functions.runtime import required_copies
from autolayout.functions.runtime.guard import Drop, GuardedRun, Route
from autolayout.functions.strategies import STRATEGIES, compiled, strategies_of, untried
from autolayout.functions.strategies.strategy import Strategy
from autolayout.settings import Settings
from autolayout.torch_api.dynamo import is_dynamo_loaded
from autolayout.units import format_bytes

_COMPILING_SECONDS = 15.0
_OPERATORS_SECONDS = 1.0
_IMPORTING_SECONDS = 1.5  # Of Dynamo.
# The plain call without a plan. It is told from a stored `native` by identity.
_UNPLANNED = Choice("native")


class FunctionCall(Call[Function, Recipe]):
    max_tunings = 32

    def __init__(self, described: CallSpec, settings: Settings, drop: Drop) -> None:
        callee = self._callee = described.callee
        self.spec, self.device, self.allowed = described.spec, described.device, described.allowed
        self._strategies = strategies_of(callee)
        self.may_compile = _may_compile(callee, settings.effort)
        self._described = described
        self._drop = drop
        self._off = settings.mode == "off"
        self._just_tuned = False

    def timing_obstacle(self) -> str | None:
        return PROFILED if is_profiled() else super().timing_obstacle()

    def default(self) -> Choice:
        return _UNPLANNED

    def tuning_seconds(self, effort: str, call_seconds: float, nearby: Nearby) -> float:
        is_allowed = compiled.NAME in self._strategies
        compiling = _COMPILING_SECONDS * (is_allowed and _may_compile(self._callee, effort))
        compiling += _OPERATORS_SECONDS * (call_seconds > 1e-3 and "operators" in self._strategies)
        importing = _IMPORTING_SECONDS * (effort != "quick" and not is_dynamo_loaded())
        return 15 * call_seconds + compiling + importing + 0.1

    def tune(self, effort: str, hints: Sequence[Choice], nearby: Nearby) -> Decision:
        from autolayout.functions.search.tuner import Tuner  # A run from stored plans needs none.

        tuner, allowed = Tuner(self._described, effort, hints, nearby), self.allowed
        decision = _with_all_strategies(self._callee, tuner.decide())
        self._just_tuned = True
        # Only a number of bytes among the options is part of the spec.
        own = self._callee.options.memory_limit
        if allowed is None or (own is not None and own.share is None):
            return decision
        return decision.under(*short_of_memory(tuner.room.wanted_bytes, allowed))

    def has_compiler(self) -> bool:
        return compiled.works(self._described)

    def compiles(self, choice: Choice) -> bool:
        strategy = self._strategies.get(choice.strategy)
        return strategy is not None and strategy.compiles

    def parse(self, choice: Choice) -> Recipe:
        if choice.strategy not in STRATEGIES and choice.strategy not in self._strategies:
            raise UnknownNameError(f"its strategy {choice.strategy!r} is not one of this call's")
        return parse_recipe(Recipe, choice)

    def bind(self, choice: Choice) -> Function:
        described, callee = self._described, self._callee
        if choice is _UNPLANNED:
            if not described.plain_fits():
                raise described.too_large("it has no plan")
            return callee.function if self._off else self._unplanned()
        recipe = self.read(choice)
        if recipe.required and choice.strategy == "contiguous":
            return required_copies.OnCopies(callee)
        if (strategy := self._strategies.get(choice.strategy)) is None:
            raise UnfitPlanError(f"its strategy {choice.strategy!r} is not one of this call's")
        route = strategy.bind(described, recipe)
        if described.allowed is not None and not self._just_tuned and described.opaque is None:
            self._check_memory(strategy, route, recipe, described.allowed)
        if not strategy.needs_guard(recipe.outputs):
            return route.function
        if recipe.outputs is None:
            raise UnfitPlanError("it does not describe the result")
        route = replace(route, outputs=recipe.outputs, graph=self._graph(recipe.outputs))
        guards = self._drop, described.backend, functools.partial(strategy.may_repeat, recipe)
        fits = [functools.partial(_require_fit, callee)] * (described.allowed is not None)
        return GuardedRun(route, callee.function, *guards, *fits)

    def _unplanned(self) -> Function:
        """One for all the bindings of these layouts, so that a failed run is made only once."""
        layouts = tuple((x.shape, x.stride()) for x in self._described.arguments.tensors.values())
        known, key = self._callee.unplanned, (self.spec, layouts)
        return known.get(key) or known.remember(key, required_copies.Unplanned(self._callee))

    def _graph(self, outputs: tuple[Output, ...]) -> OutputGraph | None:
        """No recipe holds the plain call's graph, so that its guard covers plans of any release."""
        if not any(output.grad for output in outputs):
            return None
        described, facts = self._described, facts_of(self._described)
        if facts.graph is None and not described.backend.is_capturing() and described.plain_fits():
            learn_graph(described)
        if facts.graph is not None and len(facts.graph.marks) != len(outputs):
            facts.graph = None  # It is that of another path through the function.
        return facts.graph

    def _check_memory(self, strategy: Strategy, route: Route, recipe: Recipe, allowed: int) -> None:
        """A plan holds for its bucket, in which this call may be the larger one."""
        tensors = self._described.arguments.tensors
        need = None
        if recipe.peak_bytes is not None and len(recipe.elements) == len(tensors):
            pairs = zip(tensors.values(), recipe.elements, strict=True)
            growth = math.prod(max(t.numel() / max(count, 1), 1) for t, count in pairs)
            need = int(recipe.peak_bytes * growth)
            if need <= allowed and (growth == 1 or strategy.compiles):
                return
        if not strategy.compiles or need is None:
            # Compiled code needs no more than the plain call, which stands in for it here.
            eager = self._callee.function if strategy.compiles else route.function
            if (predicted := working_bytes(eager, self._described.call)) is not None:
                need = predicted + sum(tensors[step.name].nbytes for step in route.steps)
        if need is not None and need > allowed:
            raise UnfitPlanError(f"it does not fit the memory limit of {format_bytes(allowed)}")


def _may_compile(callee: Callee, effort: str) -> bool:
    return effort != "quick" or callee.options.names(compiled.NAME)


def _with_all_strategies(callee: Callee, decision: Decision) -> Decision:
    """A plan lists the strategies that it knew of, so that `explain` can tell an older one."""
    if not (names := untried(callee, decision)):
        return decision
    skipped = [Trial(name, name, Status.SKIPPED, reason="it does not apply here") for name in names]
    return replace(decision, trials=(*decision.all_trials(), *skipped))


def _require_fit(callee: Callee, call: Invocation) -> None:
    """A plan may fall back on the plain call, but never beyond the limit."""
    if not (described := callee.describe(call)).plain_fits():
        raise described.too_large("its plan failed for these inputs")
