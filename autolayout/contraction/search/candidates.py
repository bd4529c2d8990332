"""The candidates of one contraction: their budget, their trial inputs, and how one enters."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from autolayout.contraction.lowerings import has_kernels
from autolayout.contraction.plan_kernels import tuned_on
from autolayout.contraction.planning.overlap import overlapping
from autolayout.contraction.planning.paths import NETWORK_STEPS, path_seconds
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.splitting import chunk_count, shared_among
from autolayout.contraction.runtime import overflow
from autolayout.contraction.runtime.binding import Binder
from autolayout.contraction.search.inputs import TrialInputs, trial_inputs
from autolayout.engine.plan import Choice, Condition, Decision, Passing
from autolayout.engine.tuning.budget import Budget
from autolayout.engine.tuning.race import Race, Stopwatch
from autolayout.engine.tuning.timing import Candidate
from autolayout.errors import CompilerError, MemoryLimitError, UnfitPlanError, summary
from autolayout.hardware.allocation import trim_heap
from autolayout.hardware.devices import backend_for
from autolayout.support.progress import ProgressBar
from autolayout.targets import kept_memory
from autolayout.targets.lookup import on_host
from autolayout.units import format_bytes

_WHOLE_UP_TO_SECONDS = 0.03  # A call that the cost model puts above this is first timed on a slice.
_FIRST_SLICE_SECONDS = 0.01
_KERNEL_MARGIN = 1.08  # Kernels cost each new process a fraction of a second, not several.
_TRIM_FROM_BYTES = 16 << 20  # Freed buffers of this size pile up in the heap, beside the limit.
# Malloc maps a block this large afresh in every call. A slice of it must not get warm pages either.
_FRESH_FROM_BYTES = 32 << 20
_HINT_SLICE_SECONDS = 0.003
_HINT_BUDGET_SECONDS = 0.008
_FAR_BEHIND = 3
_SECONDS_PER_STEP = 0.006
_WHOLE_NETWORK_SECONDS = 2.0
_SURPRISE = 20  # A first run that takes this many times its estimate has paid for something else.


def _budget_seconds(plain_seconds: float, steps: int) -> float:
    """Ten plain calls and time to plan for a short one, and less than one call for a long one."""
    network = _SECONDS_PER_STEP * steps if steps >= NETWORK_STEPS else 0.0
    if plain_seconds < 0.3:
        return network + min(10 * plain_seconds + min(0.02 * steps + 20 * plain_seconds, 0.1), 2.0)
    return network + max(1.2, 0.8 * plain_seconds)


def _then_trim(stopwatch: Stopwatch, run: Callable[[], object]) -> float:
    seconds = stopwatch(run)
    trim_heap()
    return seconds


class Candidates:
    """Call `open` or `open_briefly`, then `enter` recipes."""

    trial: TrialInputs

    def __init__(
        self,
        binder: Binder,
        tensors: Sequence[Tensor],
        allowed: int | None,
        strategies: Sequence[str],
        bar: ProgressBar,
    ) -> None:
        if binder.limited:  # Candidates differ in what they need, so none may leave memory behind.
            kept_memory.release()
            binder = replace(binder, keep_arena=False)
        self.binder = binder
        self.allowed = allowed
        self.strategies = strategies
        self.stopwatch: Stopwatch = backend_for(binder.problem.device).seconds
        self._plain = binder.runner(Recipe())
        is_host = binder.problem.target.is_host
        largest = max([binder.problem.result.nbytes(), *(n for _, n in self._plain.buffers)])
        is_mapped_afresh = is_host and largest >= _FRESH_FROM_BYTES
        if is_mapped_afresh or (binder.limited and (allowed or 0) >= _TRIM_FROM_BYTES):
            self.stopwatch = functools.partial(_then_trim, self.stopwatch)
        self.budget = Budget(_HINT_BUDGET_SECONDS)
        self.race: Race[Recipe] = Race(
            self.stopwatch, self.budget, is_host, "native" in strategies, not is_mapped_afresh
        )
        self.wanted_bytes = 0  # The most that a candidate with a chance would take if it could.
        self._tensors = tensors
        self._bar = bar
        self._plain_fits = allowed is None or self._plain.peak_bytes <= allowed
        self._whole: TrialInputs | None = None
        self._entered: list[Recipe] = []

    def open(self, first: Recipe, effort: float) -> None:
        """Size the budget and the trial by first timings, and enter the plain call."""
        own = self._first_seconds(first)
        if self._plain.seconds < _FAR_BEHIND * self.binder.runner(first).seconds:
            self.wanted_bytes = self._plain.peak_bytes
        plain = self._first_seconds(Recipe()) if self._plain_fits else 2 * own
        budget = self.budget.seconds = (
            _budget_seconds(min(plain, 1.5 + 3 * own), len(first.path)) * effort
        )
        is_whole = own <= 0.02
        # A slice would shrink a network's steps unevenly, and each is timed alone anyway.
        if len(first.path) >= NETWORK_STEPS and own < _WHOLE_NETWORK_SECONDS:
            is_whole, budget = True, max(budget, 5 * own * effort)
            self.budget.seconds = budget
        self.trial = self._trial(first, 1.0 if is_whole else budget / 24 / own)
        far_behind = self._plain_fits and plain > _FAR_BEHIND * own and plain > budget / 8
        self._enter_plain(self._trial(Recipe(), budget / 24 / plain) if far_behind else self.trial)

    def open_briefly(self, hint: Recipe) -> None:
        """To tell a good hint from a bad one, a small slice is enough."""
        self.trial = self._trial(hint, _HINT_SLICE_SECONDS / self._plain.seconds)
        self._enter_plain(self.trial)

    def enter(self, recipe: Recipe) -> None:
        """Cut a recipe to the limit, name its strategy, and warm it up and check it."""
        problem = self.binder.problem
        strategy = "compiled" if has_kernels(recipe) else "lowered"
        name = str(recipe)
        try:
            if strategy not in self.strategies and not recipe.split:
                recipe = replace(recipe, split=shared_among(problem, recipe.path, {}, 2))
            self.wanted_bytes = max(self.wanted_bytes, self._unlimited_bytes(recipe))
            recipe, _ = self.binder.fitted(recipe, self.allowed)
            needs = {strategy} if strategy == "compiled" or not recipe.split else set()
            if recipe.split:
                needs.add("chunked")
                labels = problem.equation.as_typed("".join(recipe.split))
                name += f" in {chunk_count(problem, recipe.split)} chunks along {labels}"
                # Kernels whose chunks only serve the cache must win by the compiled margin.
                if strategy == "lowered" or not self._fits_whole(recipe):
                    strategy = "chunked"
            if not needs.issubset(self.strategies):
                raise UnfitPlanError("`strategies` leaves it out")
            if recipe in self._entered:
                return
            candidate = self._candidate(name, strategy, recipe, self.trial)
        except (UnfitPlanError, MemoryLimitError) as error:
            self.exclude(name, strategy, error)
            return
        self._entered.append(recipe)
        if (result := self.race.enter(candidate)) is not None:
            self.race.check(candidate, functools.partial(self._check, result))
            del result
        self._settle_first_use()
        self._bar.update(self.budget.spent(), self.budget.seconds)

    def exclude(self, name: str, strategy: str, error: Exception) -> None:
        self.race.exclude(name, strategy, str(error) if name == "compiled" else summary(error))
        if isinstance(error, CompilerError):
            self.race.conditions.add(Condition(Passing.COMPILER, str(error)))

    def leader(self) -> Recipe | None:
        """The fastest recipe so far, the plain call aside."""
        return next((c.payload for c in self.race.standings() if not c.is_plain), None)

    def decide(self) -> Decision:
        self.race.run_final()
        return self.race.decide(_KERNEL_MARGIN).decision(self._choice_of)

    def _choice_of(self, candidate: Candidate[Recipe]) -> Choice:
        """A compiled winner has the plan's fall-back, so only chunks keep steps in reserve."""
        recipe = tuned_on(self.binder.problem, candidate.payload)
        if candidate.strategy != "chunked":
            recipe = replace(recipe, uncompiled=())
        return recipe.choice(candidate.strategy)

    def _settle_first_use(self) -> None:
        """On an accelerator a warm-up may take the whole budget, which a sample then refunds."""
        if not self.binder.problem.target.is_host:
            self.race.time_newcomers()

    def _check(self, result: Tensor) -> str | None:
        """On an accelerator, a check's time is mostly the first use of its own kernels."""
        with contextlib.nullcontext() if on_host(result.device) else self.budget.paused():
            return self.trial.check(result)

    def _unlimited_bytes(self, recipe: Recipe) -> int:
        """What a recipe would take if only speed chose its chunks."""
        split = overlapping(self.binder.problem, recipe.path)
        return self.binder.runner(replace(recipe, split=split)).peak_bytes

    def _fits_whole(self, recipe: Recipe) -> bool:
        whole = replace(recipe, split={})
        return self.allowed is None or self.binder.runner(whole).peak_bytes <= self.allowed

    def _enter_plain(self, trial: TrialInputs) -> None:
        if self._plain_fits:
            self.race.enter(self._candidate("native", "native", Recipe(), trial))
            self._settle_first_use()
        else:
            needed = format_bytes(self._plain.peak_bytes)
            self.race.exclude("native", "native", f"it needs {needed}")

    def _first_seconds(self, recipe: Recipe) -> float:
        estimate = self.binder.fitted(recipe, self.allowed)[1].seconds
        fraction = 1.0 if estimate < _WHOLE_UP_TO_SECONDS else _FIRST_SLICE_SECONDS / estimate
        candidate = self._candidate("", "", recipe, self._trial(recipe, fraction))
        seconds = first = self.stopwatch(candidate.run)
        # That run paid for set-up. Only a long one is not worth a second to find out how much.
        is_surprising = first > _SURPRISE * estimate / candidate.scale
        if first < _WHOLE_UP_TO_SECONDS or candidate.scale > 4 or is_surprising:
            seconds = min(first, self.stopwatch(candidate.run))
            self.budget.refund_set_up(first, seconds)
        return max(seconds * candidate.scale, 1e-7)

    def _trial(self, recipe: Recipe, fraction: float) -> TrialInputs:
        path = recipe.path or self.binder.torch_path
        with contextlib.nullcontext() if on_host(self._tensors[0].device) else self.budget.paused():
            if fraction < 0.75:
                return trial_inputs(self.binder, self._tensors, self.allowed, path, fraction)
            if self._whole is None:
                self._whole = trial_inputs(self.binder, self._tensors, self.allowed, path, 1.0)
        return self._whole

    def _candidate(
        self, name: str, strategy: str, recipe: Recipe, trial: TrialInputs
    ) -> Candidate[Recipe]:
        _, whole = self.binder.fitted(recipe, self.allowed)
        _, runner = trial.binder.fitted(recipe, trial.allowed)
        with self.budget.paused():
            runner.prepare()
        scale = 1.0
        if trial.binder.problem.sizes != self.binder.problem.sizes:
            scale = _work(self.binder, recipe) / _work(trial.binder, recipe)
        run = functools.partial(runner.shortcut or runner, trial.tensors)
        if self.binder.checks_result(recipe):
            run = functools.partial(_with_its_check, run, trial.tensors, self.binder.limited)
        kind = strategy == "native", strategy == "compiled"
        sizes = whole.peak_bytes, whole.copied_bytes
        return Candidate(name, strategy, recipe, run, *kind, *sizes, scale)


def _with_its_check(run: Callable[[], Tensor], operands: Sequence[Tensor], frugal: bool) -> Tensor:
    """The look at the result is part of a candidate's time."""
    overflow.is_suspect(result := run(), operands, frugal)
    return result


def _work(binder: Binder, recipe: Recipe) -> float:
    """A measure that grows with a slice as the recipe's time does."""
    # A slice has fewer chunks, and so hides less of its transfers.
    if binder.problem.streams() or recipe.joined:
        return binder.runner(recipe).seconds
    if recipe.steps:
        return path_seconds(binder.problem, recipe.path)
    return binder.runner(Recipe()).seconds
