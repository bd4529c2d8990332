"""The candidates of one `dispatch` call: how each enters the race, and how it is checked."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from autolayout.engine.plan import Condition, Passing, Status
from autolayout.engine.provisional import CHANGING_INPUTS
from autolayout.engine.spec.containers import tensors_in
from autolayout.engine.tuning.budget import Budget
from autolayout.engine.tuning.peaks import peak_beside, result_bytes
from autolayout.engine.tuning.race import Race, Verdict
from autolayout.engine.tuning.timing import Candidate
from autolayout.errors import UnfitPlanError
from autolayout.functions.callee import CallSpec
from autolayout.functions.effects.output_graph import OutputGraph
from autolayout.functions.effects.path import Stopped
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.copies import Copies
from autolayout.functions.runtime.guard import GuardedRun, Route
from autolayout.functions.runtime.outputs import (
    describe_outputs,
    make_contiguous,
    misfit_of,
    sharing,
)
from autolayout.functions.search.reference import Checker, StepResult
from autolayout.functions.strategies import NATIVE_STRATEGY
from autolayout.functions.strategies.strategy import Strategy
from autolayout.hardware.allocation import trim_heap
from autolayout.hardware.devices import stopwatch_for
from autolayout.support.interrupts import own
from autolayout.targets import kept_memory
from autolayout.torch_api.dynamo import is_compiler_failure
from autolayout.torch_api.profiling import recording_allocations
from autolayout.torch_api.tensors import next_node_number

# A larger result takes longer to compare than to make, so only a leader's is checked.
_CHECKED_AT_ONCE_BYTES = 1 << 20
# A short call shows its speed only once it has found its shortcut, and Python has adapted to that.
_SHORT_SECONDS, _SETTLING_RUNS = 1e-3, 12

Watch = Callable[[Callable[[], object]], object]


@dataclass(eq=False)
class Draft:
    """A candidate during tuning. Its first run shows what its plan must say."""

    name: str
    strategy: Strategy
    recipe: Recipe
    route: Route
    copied_bytes: int = 0
    is_checked: bool = False

    def learning(self, plain: list[Tensor], layout: str, graph: OutputGraph | None) -> Function:
        """The function for a first run, which completes `route` and sets `copied_bytes`."""

        def run(*args: Any, **kwargs: Any) -> Any:
            call = Invocation(args, kwargs)
            first_node = next_node_number()
            copies = Copies(call, self.route.steps)
            try:
                result = self.route.start(copies)
            except Stopped:
                raise UnfitPlanError("it takes another path on copies") from None
            if copies.written():
                raise UnfitPlanError("it writes to its copy")
            outputs = tensors_in(result)
            shares = sharing(outputs, call.tensors, copies.tensors)
            expected = describe_outputs(outputs, shares, plain, layout)
            if fault := misfit_of(outputs, shares, expected, any_order=True):
                raise UnfitPlanError(fault)
            self.route = replace(self.route, outputs=expected, graph=graph)
            addresses = [tensor.data_ptr() for tensor in outputs]
            result = self.route.finish(call, copies, result, outputs, first_node)
            pairs = zip(tensors_in(result), addresses, strict=True)
            restored = [new for new, old in pairs if new.data_ptr() != old]
            self.copied_bytes = sum(tensor.nbytes for tensor in (*copies.tensors, *restored))
            return result

        return run


class Candidates:
    """Starts with the plain call, whose first run is the reference."""

    def __init__(self, described: CallSpec, checker: Checker, budget: Budget) -> None:
        backends, callee = checker.probe.backends, described.callee
        may_win = callee.options.allows("native")
        self.race: Race[Draft] = Race(stopwatch_for(backends), budget, len(backends) == 1, may_win)
        self.checker = checker
        self.budget = budget
        self._described = described
        self._layout = callee.options.layout
        checker.sandbox.rewind()
        plain = Draft("native", NATIVE_STRATEGY, Recipe(), Route(callee.function), is_checked=True)
        self.plain, made = self._warm_up(plain, callee.function)
        self.reference = None if made is None else checker.reference(made)

    def enter(self, draft: Draft, watch: Watch = lambda run: run()) -> Candidate[Draft] | None:
        """Warm a candidate up, check it, and time it once. None if it is out by then.

        `watch` is given the untimed first run of one that compiles or tunes.
        """
        assert self.reference is not None
        if not self._may_run(draft, watch):
            return None
        plain = tensors_in(self.reference.step.result)
        self.checker.sandbox.rewind()
        first = draft.learning(plain, self._layout, self.checker.graph)
        candidate, made = self._warm_up(draft, first)
        puts_off = draft.strategy.copies and result_bytes(plain) > _CHECKED_AT_ONCE_BYTES
        if made is not None and not puts_off:
            self._passes(candidate, made)
        del made
        self.race.time_newcomers()
        return candidate if candidate in self.race.standings() else None

    def decide(self) -> Verdict[Draft]:
        """Run the final again for as long as its winners fail a check that was put off."""
        while True:
            self.race.run_final()
            verdict = self.race.decide()
            chosen = filter(None, (verdict.winner, verdict.fallback))
            if all(each.payload.is_checked or self._passes(each, None) for each in chosen):
                return verdict

    def _may_run(self, draft: Draft, watch: Watch) -> bool:
        """Do what must come before a first timed run: compiling, tuning, or a rehearsal."""
        strategy, status = draft.strategy, Status.REJECTED
        fault = None
        try:
            if strategy.compiles or strategy.tunes:
                with self.budget.paused():
                    watch(lambda: self.checker.step(draft.route.function))
                    for _ in range(_SETTLING_RUNS * (self.race.best_seconds() < _SHORT_SECONDS)):
                        self.checker.step(draft.route.function)
            elif strategy.is_own:
                fault = self._own_effect(draft.route.function)
            elif draft.recipe.draws_for or (
                strategy.copies and self.checker.probe.findings.delicate
            ):
                status, fault = Status.SKIPPED, self._other_layouts(draft.route)
        except own(Exception) as error:
            fault = self.race.failure(error)
            if strategy.compiles and is_compiler_failure(error):
                self.race.conditions.add(Condition(Passing.COMPILER, "compiling failed"))
                if re.search("compiler|triton", str(error), re.I):
                    self._described.callee.compile_failure = fault
        if fault is not None:
            self.race.exclude(draft.name, strategy.name, fault, status)
        return fault is None

    def _own_effect(self, function: Function) -> str | None:
        """It was handed over to be raced, so only its effects on tensors and generators count."""
        rehearsal = self.checker.rehearsal(self.checker.call, function)
        rehearsal.run(function, in_python=False)
        if rehearsal.findings.draws and not self.checker.probe.findings.draws:
            return "it draws random numbers, and the plain call does not"
        if not rehearsal.findings.buffers <= self.checker.probe.findings.buffers:
            return "it updates a buffer, and the plain call does not"
        return rehearsal.findings.effect if rehearsal.watch.stopped else None

    def _other_layouts(self, route: Route) -> str | None:
        """None if each operator that minds sees the plain call's layouts, as after a `flatten`."""
        rehearsal = self.checker.rehearsal(Copies(self.checker.call, route.steps).call)
        rehearsal.run(route.function)
        if effect := rehearsal.findings.effect:
            return f"on copies, {effect}"
        ours, theirs = rehearsal.findings, self.checker.probe.findings
        if ours.draws != theirs.draws:
            return "it draws random numbers, which would fall on other elements in this layout"
        if others := [
            name for name, layouts in ours.delicate if (name, layouts) not in theirs.delicate
        ]:
            return f"in this layout, torch's {others[0]} differs by more than rounding on some data"
        return None

    def _warm_up(self, draft: Draft, first: Function) -> tuple[Candidate[Draft], StepResult | None]:
        """Enter the race with `first` as the warm-up run, and return that run's result too."""
        # The race holds `run`. A cycle through `self` would keep the caller's tensors alive.
        checker, contiguous, pending = self.checker, self._layout == "contiguous", [first]
        later = functools.cache(functools.partial(as_planned, self._described))

        def run() -> StepResult:
            made = checker.step(pending.pop() if pending else later(draft))
            if contiguous:
                make_contiguous(made.result, first_node=None)
            return made

        strategy = draft.strategy
        kind = strategy is NATIVE_STRATEGY, strategy.compiles
        candidate = Candidate(draft.name, strategy.name, draft, run, *kind)
        if strategy.tunes:
            kept_memory.release()  # Else its peak would lack what it found there.
            trim_heap()
        with recording_allocations() as sizes:
            made = self.race.enter(candidate)
        if made is not None:
            candidate.peak_bytes = peak_beside(sizes, [made.result, made.gradients])
            candidate.copied_bytes = draft.copied_bytes
        return candidate, made

    def _passes(self, candidate: Candidate[Draft], made: StepResult | None) -> bool:
        candidate.payload.is_checked = True
        with self.budget.paused():  # Else a check would take the time of later candidates.
            return self.race.check(candidate, lambda: self._lasting_fault(candidate.payload, made))

    def _lasting_fault(self, draft: Draft, made: StepResult | None) -> str | None:
        """A difference says nothing of a candidate if the plain call has changed too."""
        assert self.reference is not None
        if (fault := self._fault(draft, made)) is None:
            return None
        now = self.checker.plain_reference()
        if self.checker.difference(now.step, self.reference) is None:
            return fault
        self.race.conditions.add(CHANGING_INPUTS)
        self.reference = now
        vars(self.checker).pop("on_noise", None)
        return self._fault(draft, None)

    def _fault(self, draft: Draft, made: StepResult | None) -> str | None:
        assert self.reference is not None
        checker = self.checker
        if made is None:
            fault = checker.recheck(as_planned(self._described, draft), self.reference)
        else:
            fault = checker.difference(made, self.reference)
        if fault is None and (noise := checker.on_noise) is not None:
            anywhere = replace(draft, route=replace(draft.route, path=None))
            first = anywhere.learning(tensors_in(noise.step.result), self._layout, None)
            fault = checker.recheck(first, noise)
            return fault and f"on noise, {fault}"
        return fault


def as_planned(described: CallSpec, draft: Draft) -> Function:
    """A candidate as its plan would run."""
    if not draft.strategy.needs_guard(draft.route.outputs):
        return draft.route.function
    may_repeat = functools.partial(draft.strategy.may_repeat, draft.recipe)
    function = described.callee.function
    return GuardedRun(draft.route, function, _refuse, described.backend, may_repeat)


def _refuse(reason: str, error: Exception | None) -> None:
    raise UnfitPlanError(reason)
