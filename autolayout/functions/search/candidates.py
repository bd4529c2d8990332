"""The race of one `dispatch` call: who enters, how they are checked, and what is decided."""

import functools
import itertools
import re
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autolayout.errors import UnfitPlanError
from autolayout.functions.effects.footprint import result_bytes
from autolayout.functions.effects.probe import Probe
from autolayout.functions.options import Function
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime import outputs
from autolayout.functions.runtime.guard import Copies, GuardedRun
from autolayout.functions.search.draft import Contender
from autolayout.functions.search.reference import Judge, Outcome, Reference
from autolayout.functions.target import Target
from autolayout.hardware.devices import Backend, stopwatch_for
from autolayout.interrupts import finishing, own
from autolayout.plan import Choice, Condition, Decision
from autolayout.spec.containers import tensors_in
from autolayout.torch_private import is_compiler_failure, recording_allocations
from autolayout.tuning.budget import Budget
from autolayout.tuning.race import Race
from autolayout.tuning.timing import Candidate

# A larger result takes longer to compare than to make, so only a leader's is checked.
_CHECKED_AT_ONCE_BYTES = 1 << 20


class Contest:
    """Made with the plain call's run, whose outcome is the reference."""

    def __init__(self, target: Target, judge: Judge, backend: Backend, budget: Budget) -> None:
        backends = judge.probe.backends
        self.race = Race(stopwatch_for(backends), budget, on_host=len(backends) == 1)
        self.contenders: dict[str, Contender] = {}
        self._target = target
        self._judge = judge
        self._backend = backend
        self._budget = budget
        judge.probe.rewind()
        native = self.contenders["native"] = Contender(
            "native", "native", target.function, checked=True
        )
        self.reference: Reference | None = None
        outcome = self._warm_up(native, target.function)
        if outcome is not None:
            self.reference = judge.reference(outcome)

    def enter(self, contender: Contender, check_later: bool = False) -> bool:
        """Warm a contender up and check it. Returns whether it is in the race."""
        assert self.reference is not None
        plain = tensors_in(self.reference.outcome.result)
        self._judge.probe.rewind()
        self.contenders[contender.name] = contender
        first = contender.learning(plain, self._target.options.layout, self._judge.wiring)
        outcome = self._warm_up(contender, first)
        if outcome is None:
            return False
        put_off = check_later and result_bytes(plain) > _CHECKED_AT_ONCE_BYTES
        passed = put_off or self._passes(contender, outcome)
        del outcome
        self.race.time_newcomers()
        return passed and any(c.name == contender.name for c, _ in self.race.standings())

    def enter_implementation(self, contender: Contender) -> bool:
        """The user's own code may have effects that the function has not, so it is rehearsed."""
        rehearsal = Probe(contender.function, self._judge.call, self._backend, rehearsal=True)
        try:
            rehearsal.run(contender.function)
            fault = rehearsal.findings.effect if rehearsal.stopped else None
        except own(Exception) as error:
            fault = self.race.failure(error)
        finally:
            rehearsal.rewind()
        if rehearsal.findings.draws and not self._judge.probe.findings.draws:
            fault = "it draws random numbers, and the plain call does not"
        if fault is not None:
            self.race.exclude(contender.name, contender.strategy, fault, "rejected")
        return fault is None and self.enter(contender)

    def draws_alike(self, contender: Contender) -> bool:
        """Whether its random operators see the plain call's layouts, as after a `flatten`."""
        judge = self._judge
        judge.probe.rewind()
        try:
            call = Copies(judge.call, contender.steps).call
            rehearsal = Probe(contender.function, call, self._backend, rehearsal=True)
            finishing(lambda: rehearsal.run(contender.function), rehearsal.undo)
        except own(Exception) as error:
            self.race.exclude(contender.name, contender.strategy, self.race.failure(error))
            return False
        if not (alike := rehearsal.findings.draws == judge.probe.findings.draws):
            reason = "it draws random numbers, which would fall on other elements in this layout"
            self.race.exclude(contender.name, contender.strategy, reason)
        return alike

    def enter_compiled(self, contender: Contender) -> bool:
        """Compile outside the budget and the clock, then enter."""
        try:
            with self._budget.paused():
                self._judge.step(contender.function)
        except own(Exception) as error:
            reason = self.race.failure(error)
            if is_compiler_failure(error):
                self.race.conditions.add(Condition("compiler", "compiling failed"))
                if re.search("compiler|triton", str(error), re.I):
                    self._target.compile_failure = reason
            self.race.exclude(contender.name, contender.strategy, reason, "rejected")
            return False
        return self.enter(contender)

    def leaders(self) -> Iterator[Contender]:
        """The contenders that are ahead of the plain call, fastest first."""
        ranked = (self.contenders[candidate.name] for candidate, _ in self.race.standings())
        return itertools.takewhile(lambda contender: contender.strategy != "native", ranked)

    def decide(self, native_may_win: bool, base: Recipe) -> Decision:
        """Choose, and write the winner's recipe on top of `base`."""
        decision = self._final(native_may_win)
        trials = tuple(
            replace(trial, peak_bytes=entry.peak_bytes, copied_bytes=entry.copied_bytes)
            if (entry := self.contenders.get(trial.name)) and trial.seconds is not None
            else trial
            for trial in decision.trials
        )
        fallback = decision.fallback and self._choice(decision.fallback, base)
        choice = self._choice(decision.choice, base)
        return replace(decision, choice=choice, trials=trials, fallback=fallback)

    def guarded(self, contender: Contender) -> Function:
        """The contender as its plan would run, apart from the first call."""
        if contender.strategy == "native":
            return contender.function
        return GuardedRun(
            contender.route(self._judge.wiring),
            self._target.function,
            _refuse,
            self._target.survey.bindings,
            self._backend,
            self._judge.probe.findings.branches,
            has_run=True,
        )

    def _final(self, native_may_win: bool) -> Decision:
        """Run the final again for as long as its winners fail a check that was put off."""
        while True:
            self.race.run_final(native_may_win)
            decision = self.race.decide(native_may_win)
            chosen = map(self._contender, filter(None, (decision.choice, decision.fallback)))
            if all(contender.checked or self._passes(contender, None) for contender in chosen):
                return decision

    def _contender(self, entered: Choice) -> Contender:
        return self.contenders[entered.recipe.get("candidate", "native")]

    def _choice(self, entered: Choice, base: Recipe) -> Choice:
        contender = self._contender(entered)
        recipe = replace(base, peak_bytes=contender.peak_bytes if base.elements else None)
        if contender.strategy != "native":
            recipe = replace(
                recipe,
                copies=contender.copies,
                outputs=contender.outputs,
                branches=self._judge.probe.findings.branches,
                static_for=contender.static_for,
                draws_for=contender.draws_for,
            )
        return recipe.choice(contender.strategy)

    def _warm_up(self, contender: Contender, first: Function) -> Outcome | None:
        """Enter the race with `first` as the warm-up run, and return that run's outcome."""
        judge, contiguous = self._judge, self._target.options.layout == "contiguous"
        # The race holds `run`. A cycle through `self` would keep the caller's tensors alive.
        guarded = weakref.WeakMethod(self.guarded)
        later = functools.cache(lambda: guarded()(contender))  # type: ignore[misc]
        outcomes: list[Outcome] = []
        pending = [first]

        def run() -> Any:
            outcome = judge.step(pending.pop() if pending else later())
            if contiguous:
                outputs.make_contiguous(outcome.result, first_node=None)
            return outcome

        choice = Choice(contender.strategy, {"candidate": contender.name})
        with recording_allocations() as sizes:
            entered = self.race.enter(Candidate(contender.name, choice, run), outcomes.append)
        if not entered:
            return None
        if sizes:
            kept = result_bytes([outcomes[0].result, outcomes[0].gradients])
            contender.peak_bytes = max(max(itertools.accumulate(sizes)) - kept, 0)
        return outcomes.pop()

    def _fault(self, contender: Contender, outcome: Outcome | None) -> str | None:
        assert self.reference is not None
        judge = self._judge
        if outcome is None:
            fault = judge.recheck(self.guarded(contender), self.reference)
        else:
            fault = judge.difference(outcome, self.reference)
        if fault is None and (noise := judge.on_noise) is not None:
            first = replace(contender).learning(
                tensors_in(noise.outcome.result), self._target.options.layout, None
            )
            fault = judge.recheck(first, noise)
            return fault and f"on noise, {fault}"
        return fault

    def _passes(self, contender: Contender, outcome: Outcome | None) -> bool:
        try:
            with self._budget.paused():  # Else a check would take the time of later candidates.
                fault = self._fault(contender, outcome)
        except own(Exception) as error:
            fault = self.race.failure(error)
        contender.checked = True
        if fault is not None:
            self.race.reject(contender.name, fault)
        return fault is None


def _refuse(reason: str, error: Exception | None) -> None:
    raise UnfitPlanError(reason)
