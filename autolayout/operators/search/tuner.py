"""The race of an operator's candidates."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import NATIVE, Choice, Condition, Decision, Passing
from autolayout.engine.provisional import CHANGING_INPUTS, OUT_OF_MEMORY, short_of_memory
from autolayout.engine.tuning.budget import Budget
from autolayout.engine.tuning.peaks import peak_beside, result_bytes
from autolayout.engine.tuning.race import MARGIN, Race
from autolayout.engine.tuning.timing import Candidate
from autolayout.errors import UnfitPlanError, UnsuitedError, summary
from autolayout.hardware.allocation import empty_strided, trim_heap
from autolayout.hardware.devices import backend_for
from autolayout.hardware.memory import is_out_of_memory
from autolayout.operators.plan_kernels import kernels_at, note_of
from autolayout.operators.recipe import Recipe
from autolayout.operators.search.inputs import Inputs, orders_of
from autolayout.operators.site import Made, Site, Strategy
from autolayout.support.interrupts import own, suppress
from autolayout.targets import kept_memory
from autolayout.targets.weights import Policy, kept_for_trials
from autolayout.torch_api.profiling import recording_allocations
from autolayout.units import format_bytes

# By effort, a race may cost so many plain calls, and so many seconds more.
_ALLOWANCES = {"quick": (12, 0.02), "normal": (16, 0.05), "full": (60, 0.6)}
# In a real pass, the other layers have pushed a weight out of the caches. Reading this much does
# the same. It matters only for a weight that is larger than the other arguments.
_SWEEP_BYTES = 48 << 20
# In a real program, malloc has given a block this large back to the system by the next call. In a
# race it would hand out the same warm pages again and again.
_FRESH_FROM_BYTES = 8 << 20
_CLOSE = 1.3  # In a near bucket, only what came this close to the winner is tried again.

Entry = tuple[Strategy, Recipe]


class Tuner:
    def __init__(
        self,
        site: Site,
        tensors: Sequence[Tensor],
        policy: Policy,
        allowed: int | None,
        effort: str,
    ) -> None:
        self._copies: dict[Hashable, Tensor] = {}
        # Only the winner's copies of weights are kept.
        self._site = replace(site, keep=functools.partial(kept_for_trials, self._copies, policy))
        self._tensors = tensors
        self._allowed = math.inf if allowed is None else allowed
        self._wanted = self._held = Inputs.nbytes(site)
        self._effort = effort
        self._backend = backend_for(site.device)

    def decide(self, hints: Sequence[Choice], nearby: Nearby) -> Decision:
        """Raises `UnsuitedError` if the plain call fails."""
        likely = {hint.strategy for hint in hints} or _likely(nearby.guide())
        if likely == {"native"}:
            decision = Decision(NATIVE, "the plain call is far ahead")
        elif not self._has_room(self._held):
            decision = Decision(NATIVE, "the memory limit leaves no room for trials")
        else:
            try:
                decision = self._race(likely)
            except own(RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                return Decision(NATIVE, "no candidate could be timed").under(OUT_OF_MEMORY)
            finally:
                self._copies.clear()
        if likely and not hints:
            decision = decision.after_neighbour()
        if self._wanted > self._allowed:
            decision = decision.under(*short_of_memory(self._wanted, int(self._allowed)))
        return decision

    def _has_room(self, nbytes: int) -> bool:
        self._wanted = max(self._wanted, nbytes)
        return nbytes <= self._allowed

    def _race(self, likely: set[str]) -> Decision:
        site = self._site
        inputs, plain = Inputs(site, self._tensors), site.caller()
        try:
            with recording_allocations() as sizes:
                result = plain(*inputs.tensors)
        except own(Exception) as error:
            if is_out_of_memory(error):
                raise
            raise UnsuitedError from error
        orders, hidden = orders_of(result), peak_beside(sizes, result)
        self._held += 2 * result_bytes(result)
        is_large = site.target.is_host and result_bytes(result) >= _FRESH_FROM_BYTES
        del result
        calls, seconds = _ALLOWANCES[self._effort]
        sweep, budget = self._sweep(), Budget(seconds)

        def stopwatch(run: Callable[[], object]) -> float:
            if sweep is not None:
                sweep.sum()
            if is_large:
                trim_heap()
            return self._backend.seconds(run)

        race: Race[Choice] = Race(
            stopwatch, budget, site.target.is_host, repeats=sweep is None and not is_large
        )
        run = functools.partial(plain, *inputs.tensors)
        race.enter(Candidate("native", "native", NATIVE, run, True, False, hidden, hidden))
        race.time_newcomers()
        budget.seconds += calls * race.best_seconds()
        with budget.paused():
            field = self._built(race, list(self._entries(race, inputs, likely, orders)))
        runs = {}
        for (strategy, recipe), made in field:
            candidate = Candidate(
                recipe.label(strategy.name),
                strategy.name,
                replace(recipe, tuned_on=note_of(site) if recipe.compiled else {}).choice(
                    strategy.name
                ),
                functools.partial(made.run, *inputs.tensors),
                is_compiled=recipe.compiled,
                peak_bytes=made.peak_bytes,
                copied_bytes=made.kept_bytes,
                margin=site.operator.margin_of_copies(site) if made.kept_bytes else 1.0,
            )
            runs[candidate] = made.run
            # Packing weights and tuning nested operators happen once. A failure shows as it enters.
            with budget.paused(), suppress(Exception):
                if strategy.nests or made.kept_bytes:
                    candidate.run()
            race.enter(candidate)
        race.run(budget.left() / 2, rounds=3)
        return self._checked_verdict(race, inputs, runs)

    def _checked_verdict(
        self, race: Race[Choice], inputs: Inputs, runs: dict[Candidate[Choice], Callable[..., Any]]
    ) -> Decision:
        """Comparing takes longer than most candidates, so only the winners are checked."""
        plain = self._site.caller()
        expected = functools.cache(lambda: inputs.outcome(plain))

        def fault_of(run: Callable[..., Any]) -> str | None:
            fault = inputs.fault(run, expected())
            if fault is not None and inputs.fault(plain, expected()) is not None:
                race.conditions.add(CHANGING_INPUTS)
            return fault

        while True:
            race.run_final()
            verdict = race.decide(compiled_margin=MARGIN, compiled_over_plain=MARGIN**2)
            chosen = [x for x in (verdict.winner, verdict.fallback) if x is not None and x in runs]
            if all([race.check(x, functools.partial(fault_of, runs.pop(x))) for x in chosen]):  # noqa: C419
                return verdict.decision(lambda candidate: candidate.payload)

    def _sweep(self) -> Tensor | None:
        site = self._site
        steady = sum(site[name].nbytes for name in site.steady)
        others = sum(x.nbytes for x in site.tensors.values()) - steady
        if steady <= others or self._held + _SWEEP_BYTES > self._allowed / 2:
            return None
        return empty_strided((_SWEEP_BYTES // 4,), (1,), torch.float32, site.device).zero_()

    def _entries(
        self, race: Race[Choice], inputs: Inputs, likely: set[str], orders: Any
    ) -> Iterator[Entry]:
        for strategy in self._site.operator.strategies:
            recipes = list(strategy.propose(self._site))
            if recipes and likely and strategy.name not in likely:
                race.exclude(strategy.name, strategy.name, "it was far behind in a similar call")
                continue
            if recipes and strategy.search and self._has_room(2 * self._held):
                tensors = [x.conj() if x.is_conj() else x for x in inputs.tensors]
                recipes = list(strategy.search(self._site, tensors, self._effort))
            for recipe in recipes:
                if recipe.compiled and self._effort == "quick":
                    race.exclude(
                        recipe.label(strategy.name), strategy.name, 'the effort is "quick"'
                    )
                else:
                    yield strategy, replace(recipe, results=orders)

    def _built(self, race: Race[Choice], entries: list[Entry]) -> list[tuple[Entry, Made]]:
        """Those that fit and whose kernels build. All kernels are built at once."""
        field = []
        for strategy, recipe in entries:
            try:
                made = self._site.made(strategy, recipe)
            except UnfitPlanError:
                continue
            self._held += made.kept_bytes
            if self._has_room(self._held + made.peak_bytes):
                field.append(((strategy, recipe), made))
            else:
                self._held -= made.kept_bytes
                need = format_bytes(made.peak_bytes + made.kept_bytes)
                race.exclude(recipe.label(strategy.name), strategy.name, f"it needs {need}")
        if self._site.is_limited:
            kept_memory.release()
        if not any(recipe.compiled for (_, recipe), _ in field):
            return field
        try:
            self._site.target.load(
                kernels_at(self._site).union(*(made.kernels for _, made in field))
            )
        except UnfitPlanError as error:
            race.conditions.add(Condition(Passing.COMPILER, "kernels could not be built"))
            race.exclude("compiled", "compiled", summary(error))
            return [entry for entry in field if not entry[0][1].compiled]
        return field


def _likely(guide: Decision | None) -> set[str]:
    """The strategies that did well in a near bucket, and the best that needs no compiler."""
    if guide is None or not (times := [(x.seconds, x.strategy) for x in guide.trials if x.seconds]):
        return set()
    close = {name for seconds, name in times if seconds <= _CLOSE * min(times)[0]}
    return close | {x.strategy for x in (guide.choice, guide.fallback) if x}
