"""Finds the recipes that enter the race of a contraction."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from autolayout.contraction.lowerings import has_kernels
from autolayout.contraction.lowerings.builder import Builder, Step
from autolayout.contraction.planning.costs import CACHE_BYTES
from autolayout.contraction.planning.overlap import finer_splits, overlapping
from autolayout.contraction.planning.paths import good_paths, path_seconds
from autolayout.contraction.planning.problem import HALF_DTYPES
from autolayout.contraction.planning.recipe import Recipe, Variant
from autolayout.contraction.planning.splitting import Split, chunk_count
from autolayout.contraction.runtime.program import cheapest, lower, ranked_variants
from autolayout.contraction.search.candidates import Contest
from autolayout.contraction.search.steps import Ranked, StepTuner, shortlist
from autolayout.errors import MemoryLimitError, UnfitPlanError
from autolayout.kernels import toolchain
from autolayout.plan import Decision
from autolayout.units import format_seconds


@dataclass(frozen=True)
class Effort:
    budget: float  # A factor on the budget.
    paths: int
    variants: int  # Timed per step.
    compile_from_seconds: float


EFFORTS = {
    "quick": Effort(0.7, 2, 3, math.inf),
    "normal": Effort(1.0, 3, 4, 3e-5),
    "full": Effort(5.0, 4, 8, 1e-5),
}

_PATH_SLACK = 2.0  # Paths that the cost model puts further behind the best are not tried.


def try_hints(contest: Contest, hints: list[Recipe]) -> Decision:
    """Race another machine's winner and its fall-back against the plain call only."""
    contest.open_briefly(hints[0])
    for hint in hints:
        if hint.steps:
            contest.enter(hint)
    return contest.decide()


class Search:
    """Torch's operators first, then kernels, then chunks for the best so far."""

    def __init__(self, contest: Contest, effort: Effort) -> None:
        self.contest = contest
        self.binder = contest.binder
        self.problem = contest.binder.problem
        self.budget = contest.budget
        self.effort = effort

    def run(self) -> Decision:
        contest, strategies = self.contest, self.contest.strategies
        starts = self._starts()
        contest.open(starts[0], self.effort.budget)
        compiles = "compiled" in strategies and self.problem.device.type == "cpu"
        if "lowered" in strategies or "chunked" in strategies:
            for index, start in enumerate(starts):
                if index == 0 or self.budget.left() > 0.55 * self.budget.seconds:
                    self._enter_variants(start, (0.2 if compiles else 0.5) / len(starts), False)
            contest.race.time_newcomers()
        if compiles:
            self._enter_compiled(contest.leader() or starts[0], starts[0])
        if "chunked" in strategies:
            for recipe in self._splits(contest.leader() or starts[0]):
                if self.budget.left() > 0.15 * self.budget.seconds:
                    contest.enter(recipe)
        return contest.decide()

    def _starts(self) -> list[Recipe]:
        """The cost model's recipe for each promising path, the best first."""
        problem = self.problem
        paths = good_paths(problem, self.binder.torch_path)[: self.effort.paths]
        cutoff = _PATH_SLACK * path_seconds(problem, paths[0])
        starts = [self.binder.modelled(paths[0], self.contest.allowed)[0]]
        for path in paths[1:]:
            if path_seconds(problem, path) <= cutoff:
                with contextlib.suppress(MemoryLimitError):
                    starts.append(self.binder.modelled(path, self.contest.allowed)[0])
        if problem.streams() and "chunked" not in self.contest.strategies:
            starts = [replace(start, split={}) for start in starts]
        # Where the CPU has half-precision products, float32 may still be faster.
        if problem.dtype in HALF_DTYPES and not starts[0].widen and problem.device.type == "cpu":
            starts.append(replace(starts[0], widen=True))
        return starts

    def _enter_variants(self, start: Recipe, share: float, compiled: bool) -> None:
        """One step: its best variants race as they are. More: each step is tuned in turn."""
        contest, seconds = self.contest, share * self.budget.seconds
        if len(start.path) > 1:
            fitted, _ = contest.trial.binder.fitted(start, contest.trial.allowed)
            tuner = StepTuner(contest.trial, contest.stopwatch, self.budget, self.effort.variants)
            tuned = tuner.tune(fitted, seconds, compiled, "lowered" not in contest.strategies)
            if compiled == has_kernels(tuned):
                contest.enter(replace(start, steps=tuned.steps))
            return
        with self.budget.paused() if compiled else contextlib.nullcontext():
            field = shortlist(self._ranked(start, compiled), self.effort.variants)
            toolchain.load([source for _, trial in field for source in trial.sources])
        deadline = self.budget.spent() + seconds
        for index, (variant, _) in enumerate(field):
            if index < 2 or self.budget.spent() < deadline:
                split = self._streaming_split(start)
                contest.enter(replace(start, steps=(variant,), split=split))

    def _ranked(self, start: Recipe, compiled: bool) -> Ranked:
        ranked: Ranked = []

        def collect(index: int, builder: Builder, step: Step) -> Variant:
            ranked.extend(ranked_variants(builder, step, compiled))
            return cheapest(index, builder, step)

        lower(self.problem.cut(self._streaming_split(start)), start.path, start.widen, collect)
        return ranked

    def _streaming_split(self, start: Recipe) -> Split:
        """The chunks that every variant shares. Those for the limit are each variant's own."""
        if self.problem.streams() and "chunked" in self.contest.strategies:
            return overlapping(self.problem, start.path, {})
        return {}

    def _enter_compiled(self, uncompiled: Recipe, first: Recipe) -> None:
        race = self.contest.race
        if self.effort.compile_from_seconds == math.inf:
            race.exclude("compiled", "compiled", 'the effort is "quick"')
            return
        if (seconds := race.best_seconds()) < self.effort.compile_from_seconds:
            race.exclude("compiled", "compiled", f"the call takes only {format_seconds(seconds)}")
            return
        # Kernels favour the path with the least work, which torch's operators may not.
        starts = [first] * (first.path != uncompiled.path) + [uncompiled]
        widen = self.problem.dtype in HALF_DTYPES
        try:
            toolchain.compiler()
            for start in starts:
                start = replace(start, widen=widen, uncompiled=start.steps)
                self._enter_variants(start, 0.25 / len(starts), compiled=True)
        except (UnfitPlanError, MemoryLimitError) as error:
            self.contest.exclude("compiled", "compiled", error)
        race.time_newcomers()

    def _splits(self, leader: Recipe) -> Iterator[Recipe]:
        """Chunks along other labels, and smaller ones: intermediates may then stay in the cache."""
        if self.problem.streams():
            yield from self._other_overlaps(leader)
            return
        runner = self.binder.runner(leader)
        peak = runner.peak_bytes
        tries = [(self.contest.allowed, next(iter(leader.split)))] if leader.split else []
        if self.problem.device.type == "cpu":
            tries += [(n, "") for n in (CACHE_BYTES, CACHE_BYTES // 4) if peak > 1.5 * n]
        elif leader.split:
            tries.append((peak // 4, ""))
        for limit, avoid in tries:
            try:
                recipe, chunked = self.binder.fitted(replace(leader, split={}), limit, avoid)
            except MemoryLimitError:
                continue
            if chunked.seconds < 2 * runner.seconds:
                yield recipe

    def _other_overlaps(self, leader: Recipe) -> Iterator[Recipe]:
        """Four times more chunks and four times fewer, and about 4 and 16."""
        count = chunk_count(self.problem, leader.split)
        wanted = {4 * count, max(count // 4, 4), 16} - {count}
        seconds = self.binder.runner(leader).seconds
        for split in finer_splits(self.problem, leader.path, {}):
            if reached := {n for n in wanted if n <= chunk_count(self.problem, split)}:
                wanted -= reached
                recipe = replace(leader, split=split)
                if self.binder.runner(recipe).seconds < 1.5 * seconds:
                    yield recipe
            if not wanted:
                return
