"""Finds the recipes that enter the race of a contraction."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from autolayout.contraction.lowerings import has_kernels
from autolayout.contraction.lowerings.lower import Draft, cheapest, lower, ranked_variants
from autolayout.contraction.planning.costs import CACHE_BYTES, rates_of
from autolayout.contraction.planning.overlap import finer_splits, overlapping
from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.planning.paths import NETWORK_STEPS, path_seconds
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.splitting import (
    Split,
    cached_pieces,
    chunk_count,
    pieces_seconds,
)
from autolayout.contraction.search import allowance
from autolayout.contraction.search.candidates import Candidates
from autolayout.contraction.search.steps import (
    StepTuner,
    available,
    compile_drafts,
    shortlist,
)
from autolayout.engine.plan import Decision
from autolayout.errors import MemoryLimitError, UnfitPlanError
from autolayout.layers.steps.builder import Step, StepBuilder
from autolayout.layers.steps.variant import Variant
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.units import format_seconds


@dataclass(frozen=True)
class Depth:
    """How far the search goes at one effort."""

    budget: float  # A factor on the budget.
    paths: int
    variants: int  # Timed per step.
    compile_from_seconds: float
    is_frugal: bool = False  # Short calls get new kernels only while the allowance lasts.
    pieces_from_bytes: int = 256 << 10
    may_build: bool = True


_DEPTHS = {
    "quick": Depth(0.7, 2, 3, math.inf),
    "normal": Depth(1.0, 3, 4, 3e-5, is_frugal=True),
    "full": Depth(5.0, 4, 8, 1e-5),
}

_LIGHT = Depth(0.6, 2, 3, 1e-4, is_frugal=True, pieces_from_bytes=4 << 20)

_PIECE_BYTES = (384 << 10, 96 << 10, 24 << 10)  # For the largest buffer.
_PIECES_FROM_SHARE = 0.035  # Of the best time, for one pass over the buffers at memory speed.
_PATH_SLACK = 2.0  # Paths that the cost model puts further behind the best are not tried.


def depth_for(effort: str, names_compiled: bool, is_one_of_many: bool) -> Depth:
    """A step of a backward pass, or a further bucket of an equation, gets a lighter search."""
    depth = _LIGHT if effort == "normal" and is_one_of_many else _DEPTHS[effort]
    return replace(depth, compile_from_seconds=0.0, is_frugal=False) if names_compiled else depth


class Tuner:
    def __init__(self, candidates: Candidates, depth: Depth) -> None:
        self.candidates = candidates
        self.binder = candidates.binder
        self.problem = candidates.binder.problem
        self.budget = candidates.budget
        self.depth = depth
        self._may_build = depth.may_build
        self._is_network = len(self.problem.operands) > NETWORK_STEPS

    def try_hints(self, hints: list[Recipe]) -> Decision:
        """Race another machine's winner and its fall-back against the plain call only."""
        self.candidates.open_briefly(hints[0])
        for hint in hints:
            if hint.steps:
                self.candidates.enter(hint)
        return self.candidates.decide()

    def search(self) -> Decision:
        """Torch's operators first, then kernels, then chunks for the best so far."""
        candidates, strategies = self.candidates, self.candidates.strategies
        starts = self._starts()
        candidates.open(starts[0], self.depth.budget)
        lowerings = self.problem.target.lowerings[Step].values()
        compiles = "compiled" in strategies and any(x.compiled for x in lowerings)
        if self._is_network and compiles and self.depth.compile_from_seconds < math.inf:
            candidates.enter(starts[0])  # It is likely to end as the fall-back.
        elif "lowered" in strategies or "chunked" in strategies:
            for index, start in enumerate(starts):
                if index == 0 or self.budget.left() > 0.55 * self.budget.seconds:
                    self._enter_variants(start, (0.2 if compiles else 0.5) / len(starts), False)
            candidates.race.time_newcomers()
        if compiles:
            self._enter_compiled(candidates.leader() or starts[0], starts)
        if "chunked" in strategies:
            for recipe in self._splits(candidates.leader() or starts[0]):
                if self.budget.left() > 0.15 * self.budget.seconds:
                    candidates.enter(recipe)
        return candidates.decide()

    def _starts(self) -> list[Recipe]:
        """The cost model's recipe for each promising path, the best first."""
        problem = self.problem
        most = 1 if self._is_network else self.depth.paths
        paths = good_paths(problem, self.binder.torch_path)[:most]
        cutoff = _PATH_SLACK * path_seconds(problem, paths[0])
        starts = [self.binder.modelled(paths[0], self.candidates.allowed)[0]]
        for path in paths[1:]:
            if path_seconds(problem, path) <= cutoff:
                with contextlib.suppress(MemoryLimitError):
                    starts.append(self.binder.modelled(path, self.candidates.allowed)[0])
        if problem.streams() and "chunked" not in self.candidates.strategies:
            starts = [replace(start, split={}) for start in starts]
        # Where the CPU has half-precision products, float32 may still be faster.
        if problem.dtype in HALF_DTYPES and not starts[0].widen and problem.target.is_host:
            starts.append(replace(starts[0], widen=True))
        return starts

    def _enter_variants(self, start: Recipe, share: float, compiled: bool) -> None:
        """One step: its best variants race as they are. More: each step is tuned in turn."""
        candidates, seconds = self.candidates, share * self.budget.seconds
        if len(start.path) > 1 or start.pieces:
            fitted, _ = candidates.trial.binder.fitted(start, candidates.trial.allowed)
            tuner = StepTuner(
                candidates.trial,
                candidates.stopwatch,
                self.budget,
                self.depth.variants,
                self._may_build,
            )
            tuned = tuner.tune(fitted, seconds, compiled, "lowered" not in candidates.strategies)
            if compiled == has_kernels(tuned):
                candidates.enter(replace(start, steps=tuned.steps))
            return
        with self.budget.paused() if compiled else contextlib.nullcontext():
            field = shortlist(self._ranked(start, compiled), self.depth.variants)
            compile_drafts(self.problem.target, field)
        deadline = self.budget.spent() + seconds
        for index, draft in enumerate(field):
            if index < 2 or self.budget.spent() < deadline:
                split = self._streaming_split(start)
                candidates.enter(replace(start, steps=(draft.variant,), split=split))

    def _ranked(self, start: Recipe, compiled: bool) -> list[Draft]:
        ranked: list[Draft] = []

        def collect(index: int, builder: StepBuilder, step: Step) -> Variant:
            ranked.extend(ranked_variants(builder, step, compiled))
            return cheapest(index, builder, step)

        lower(self.problem.cut(self._streaming_split(start)), start.path, start.widen, collect)
        return available(self.problem.target, ranked, self._may_build)

    def _streaming_split(self, start: Recipe) -> Split:
        """The chunks that every variant shares. Those for the limit are each variant's own."""
        may_split = "chunked" in self.candidates.strategies
        return overlapping(self.problem, start.path) if may_split else {}

    def _enter_compiled(self, uncompiled: Recipe, modelled: list[Recipe]) -> None:
        race, first = self.candidates.race, modelled[0]
        if self.depth.compile_from_seconds == math.inf:
            race.exclude("compiled", "compiled", 'the effort is "quick"')
            return
        if (seconds := race.best_seconds()) < self.depth.compile_from_seconds:
            race.exclude("compiled", "compiled", f"the call takes only {format_seconds(seconds)}")
            return
        # Kernels favour the path with the least work, which torch's operators may not.
        starts = [uncompiled] if first.path == uncompiled.path else [first, uncompiled]
        is_host = self.problem.target.is_host
        widen = self.problem.dtype in HALF_DTYPES and is_host
        is_charged = self.depth.is_frugal and seconds < allowance.SHORT_SECONDS
        if is_charged and not allowance.is_left():
            self._may_build = False
            reason = 'this process has built many for short calls; the effort "full" builds more'
            race.exclude("new kernels", "compiled", reason)
        try:
            self.problem.target.require_compiler()
            with allowance.charged() if is_charged else contextlib.nullcontext():
                for start in starts:
                    start = replace(start, widen=widen, uncompiled=start.steps)
                    self._enter_variants(start, 0.25 / len(starts), compiled=True)
                race.time_newcomers()
                if is_host:
                    self._enter_prefetching()
                    self._enter_pieces(modelled)
                self._enter_joined(first)
        except (UnfitPlanError, MemoryLimitError) as error:
            self.candidates.exclude("compiled", "compiled", error)
        race.time_newcomers()

    def _enter_joined(self, start: Recipe) -> None:
        """One loop over all operands does more arithmetic, but makes no intermediate."""
        is_free = self.problem.optimize is None and self._may_build
        if not (self.problem.target.joiner and is_free and len(start.path) > 1):
            return
        split = self._streaming_split(start)
        recipe = replace(start, joined=True, uncompiled=start.steps, split=split)
        runner = self.binder.runner(recipe)
        if runner.kernels() and runner.seconds < _PATH_SLACK * self.binder.runner(start).seconds:
            self.candidates.enter(recipe)

    def _enter_prefetching(self) -> None:
        """It gains a tenth on some loop nests and loses half on others, so only a race can tell."""
        leader = self.candidates.leader()
        if leader and self._may_build and self.depth is not _LIGHT and not self._is_network:
            steps = [replace(x, prefetch=x.lowering == "loops") for x in leader.steps]
            recipe = replace(leader, steps=tuple(steps))
            if self.binder.runner(recipe).kernels() != self.binder.runner(leader).kernels():
                self.candidates.enter(recipe)

    def _enter_pieces(self, starts: list[Recipe]) -> None:
        """Beyond the budget, other pieces are tried only while pieces lead."""
        for start in self._in_pieces(starts):
            with contextlib.suppress(UnfitPlanError):
                self._enter_variants(start, 0.15, compiled=True)
            self.candidates.race.time_newcomers()
            leader = self.candidates.leader()
            if self.budget.left() < 0 and not (leader and leader.pieces):
                return

    def _in_pieces(self, starts: list[Recipe]) -> list[Recipe]:
        """If buffers leave a core's own cache, each thread may make all steps on small pieces."""
        leader, problem = self.candidates.leader(), self.problem
        if leader is None or problem.dtype in HALF_DTYPES or not problem.is_local():
            return []
        found, best = [], self.candidates.race.best_seconds()
        bandwidth = rates_of(problem).elements * problem.result.dtype.itemsize
        for start in starts:
            whole = replace(leader if leader.path == start.path else start, split={})
            buffers = self.binder.runner(whole).buffers
            moved = sum(nbytes for _, nbytes in buffers)
            if moved < max(self.depth.pieces_from_bytes, _PIECES_FROM_SHARE * best * bandwidth):
                continue
            for nbytes in _PIECE_BYTES[: 1 if self._is_network else self.depth.paths - 1]:
                pieces = cached_pieces(problem, start.path, buffers, nbytes)
                seconds = pieces_seconds(problem, start.path, pieces)
                recipe = replace(start, uncompiled=start.steps, pieces=pieces, split={})
                is_hopeful = pieces and seconds < best
                found += [(seconds, recipe)] * bool(is_hopeful and (seconds, recipe) not in found)
        found.sort(key=lambda entry: entry[0])
        return [recipe for _, recipe in found[: self.depth.paths - 1]]

    def _splits(self, leader: Recipe) -> Iterator[Recipe]:
        """Chunks along other labels, and smaller ones: intermediates may then stay in the cache."""
        if self.problem.streams():
            yield from self._other_overlaps(leader)
            return
        if leader.pieces:
            return
        runner = self.binder.runner(leader)
        peak = runner.peak_bytes
        tries = [(self.candidates.allowed, next(iter(leader.split)))] if leader.split else []
        if self.problem.target.is_host:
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
        for split in finer_splits(self.problem, leader.path):
            if reached := {n for n in wanted if n <= chunk_count(self.problem, split)}:
                wanted -= reached
                recipe = replace(leader, split=split)
                if self.binder.runner(recipe).seconds < 1.5 * seconds:
                    yield recipe
            if not wanted:
                return
