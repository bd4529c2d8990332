"""Times the best-ranked variants of each step, on the layouts that the step will really get."""

import contextlib
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autolayout.contraction.lowerings.lower import Draft, lower, ranked_variants, try_variant
from autolayout.contraction.planning.costs import rates_of
from autolayout.contraction.planning.paths import NETWORK_STEPS, path_seconds
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.runtime import streaming
from autolayout.contraction.search.inputs import TrialInputs
from autolayout.engine.tuning.budget import Budget
from autolayout.engine.tuning.race import Race, Stopwatch
from autolayout.engine.tuning.timing import Candidate
from autolayout.errors import UnfitPlanError
from autolayout.hardware.allocation import empty_strided
from autolayout.layers.steps.builder import Step, StepBuilder
from autolayout.layers.steps.variant import SCALAR, Variant
from autolayout.program.operations import Kernel, Launch
from autolayout.targets import kept_memory
from autolayout.targets.lookup import target_for
from autolayout.targets.runner import Runner
from autolayout.targets.target import Target

_HOPELESS = 5.0  # The cost model is not wrong by this factor.
_LONG_SECONDS = 0.001  # From here on it is right to within half of that, and trials are dear.
_THOROUGH_ABOVE = 4  # A longer shortlist takes the variants as they are ranked,
_THOROUGH_SLACK = 20.0  # up to this factor behind the best.
_MINOR_SHARE = 0.03  # A step with less of the whole time is left to the cost model.
_KERNEL_SHARE, _OWN_KERNEL_SHARE = 0.004, 0.15  # Of a network's time.
_TINY_SECONDS = 5e-6
_by_seconds = operator.attrgetter("seconds")


def shortlist(ranked: list[Draft], count: int) -> list[Draft]:
    """The best variant of each lowering, then the next best. Equal costs mean equal work."""
    distinct = {(draft.variant.lowering, draft.seconds): draft for draft in reversed(ranked)}
    hopeful = sorted(distinct.values(), key=_by_seconds)
    best = hopeful[0].seconds if hopeful else 0.0
    hopeful = [draft for draft in hopeful if draft.seconds <= _THOROUGH_SLACK * best]
    if count <= _THOROUGH_ABOVE:
        slack = _HOPELESS if best < _LONG_SECONDS else _HOPELESS / 2
        hopeful = [
            draft
            for index, draft in enumerate(hopeful)
            if draft.seconds <= slack * best
            and not any(_only_copies_more(draft.variant, x.variant) for x in hopeful[:index])
        ]
    leaders = {draft.variant.lowering: draft for draft in reversed(hopeful)}
    others = [draft for draft in hopeful if draft is not leaders[draft.variant.lowering]]
    return (sorted(leaders.values(), key=_by_seconds) + others)[:count]


def available(target: Target, drafts: list[Draft], may_build: bool) -> list[Draft]:
    """If need be, only those whose kernels are built."""
    return [x for x in drafts if may_build or not target.missing(target.kernels(x.program))]


def compile_drafts(target: Target, drafts: list[Draft]) -> None:
    target.load([kernel for draft in drafts for kernel in target.kernels(draft.program)])


def _as_launches(target: Target, builder: StepBuilder, drafts: list[Draft]) -> Iterator[Draft]:
    """Those that can run within a piece, as they would: with kernels for their copies and sums."""
    for draft in drafts:
        fork = builder.fork()
        fork.program.buffers = list(draft.program.buffers)
        with contextlib.suppress(UnfitPlanError):
            fork.program.operations = [target.as_launch(fork, x) for x in draft.program.operations]
            yield draft._replace(program=fork.finish())


def _only_copies_more(variant: Variant, other: Variant) -> bool:
    """For a matrix product, a copy that the cost model sees no gain in seldom has one."""
    same = replace(variant, pack=other.pack, buffered=other.buffered) == other
    more = variant.pack & other.pack == other.pack and variant.buffered >= other.buffered
    return same and more and (variant.lowering != "tiles" or variant.pack == other.pack)


def _ideal_seconds(builder: StepBuilder, step: Step) -> float:
    labels = [view.strides.keys() for view in step.inputs]
    elements = sum(map(builder.count, [*labels, step.output]))
    rates = builder.rates
    return builder.count(set().union(*labels)) / rates.products + elements / rates.elements


def _likeness(builder: StepBuilder, step: Step) -> tuple[Hashable, list[str]]:
    """A key that is equal for steps which differ only in names, and the labels in its order."""
    views = [*step.inputs, *filter(None, [step.target])]
    labels = list(dict.fromkeys([x for view in views for x in view.order(view.strides)]))
    rows = [(builder.sizes[x], *[view.strides.get(x) for view in views]) for x in labels]
    lifetimes = [labels.index(label) for label in builder.by_lifetime(step.output)]
    places = [(view.dtype, view.slot > builder.result.slot) for view in views]
    return (*rows, *lifetimes, *places, builder.rates.threads), labels


def _relabelled(variant: Variant, old: list[str], new: list[str]) -> Variant:
    names = dict(zip(old, new, strict=True))
    tile, fixed = (
        {names.get(x, x): n for x, n in d.items()} for d in (variant.tile, variant.fixed)
    )
    return replace(variant, vector=names.get(variant.vector, ""), tile=tile, fixed=fixed)


@dataclass(frozen=True)
class StepTuner:
    trial: TrialInputs
    stopwatch: Stopwatch
    budget: Budget
    count: int  # Variants timed per step.
    may_build: bool

    def tune(self, recipe: Recipe, seconds: float, compiled: bool, forced: bool) -> Recipe:
        """New steps for `recipe`. Its own step takes part, unless kernels are `forced`."""
        problem, tensors = self._first_chunk(recipe)
        result, target = problem.result, problem.target
        out = empty_strided(result.shape, result.strides, result.dtype, result.device)
        overhead = rates_of(problem).step_seconds(0, 0) * len(recipe.path)
        total = path_seconds(problem, recipe.path) - overhead
        allowed = self.trial.allowed
        if allowed is not None and not self.trial.binder.problem.is_local():
            allowed -= sum(block.nbytes() for block in (*problem.operands, result))

        is_long = len(recipe.path) >= NETWORK_STEPS
        decided: dict[Hashable, tuple[Variant, list[str]]] = {}

        planned: set[Kernel] = set()

        def price_of(kernel: Kernel) -> float:
            is_free = kernel in planned or kernel in target.loaded() or not is_long
            return 0.0 if is_free else _KERNEL_SHARE * total

        def priced(draft: Draft, repeats: float) -> Draft:
            price = sum(map(price_of, draft.program.kernels))
            return draft._replace(seconds=draft.seconds + price / repeats)

        def choose(index: int, builder: StepBuilder, step: Step) -> Variant:
            planned.update(x.kernel for x in builder.program.operations[-3:] if type(x) is Launch)
            key, labels = _likeness(builder, step)
            if key in decided:
                return _relabelled(*decided[key], labels)
            decided[key] = decide(index, builder, step), labels
            return decided[key][0]

        def decide(index: int, builder: StepBuilder, step: Step) -> Variant:
            repeats = problem.count(recipe.pieces) / builder.count(recipe.pieces)
            builder.price_of = lambda kernel: price_of(kernel) / repeats
            share = min(_ideal_seconds(builder, step) * repeats / total, 1.0)
            # Nearly every loop nest is a kernel of its own.
            leaving = "loops" if is_long and share < _OWN_KERNEL_SHARE else ""
            with self.budget.paused() if compiled and not is_long else contextlib.nullcontext():
                ranked = ranked_variants(builder, step, compiled, leaving)
                ranked = available(target, ranked, self.may_build)
            ranked = [priced(draft, repeats) for draft in ranked]
            is_tiny = is_long and any(draft.variant == SCALAR for draft in ranked)
            if compiled and not ((forced or builder.is_piece or is_tiny) and ranked):
                own = try_variant(builder, step, recipe.steps[index])
                ranked = sorted(
                    [*ranked, own or ranked_variants(builder, step)[0]], key=_by_seconds
                )
            fitting = [x for x in ranked if allowed is None or x.program.arena.nbytes <= allowed]
            if not fitting:
                return min(ranked, key=lambda draft: draft.program.arena.nbytes).variant
            field = shortlist(fitting, self.count)
            if builder.is_piece:
                field = list(_as_launches(target, builder, field)) or field[:1]
            minor = min(_MINOR_SHARE, 0.3 / len(recipe.path))
            if share < _MINOR_SHARE:  # Nothing is built just to be timed.
                field[1:] = [x for x in field[1:] if not any(map(price_of, x.program.kernels))]
            if len(field) == 1 or share < minor or field[0].seconds < _TINY_SECONDS:
                return field[0].variant
            return self._race(field, tensors, out, seconds * share)

        lowered = lower(problem, recipe.path, recipe.widen, choose, None, recipe.pieces)
        return replace(recipe, steps=lowered.steps)

    def _first_chunk(self, recipe: Recipe) -> tuple[Problem, list[Tensor]]:
        """One chunk, with its blocks on the computing device."""
        whole = self.trial.binder.problem
        chunk = whole.cut(recipe.split)
        operands, tensors = [], []
        for tensor, block in zip(self.trial.tensors, chunk.operands, strict=True):
            tensor = block.block(tensor, {}, chunk.sizes)
            local = streaming.as_computed(chunk, block)
            if local is not block:
                shape = local.compact_shape()
                moved = empty_strided(shape, local.strides, local.dtype, local.device)
                moved.copy_(tensor[tuple(map(slice, shape))])
                tensor = moved.as_strided(local.shape, local.strides)
            operands.append(local)
            tensors.append(tensor)
        result = chunk.result.packed(chunk.device)
        return replace(chunk, operands=tuple(operands), result=result), tensors

    def _race(
        self, field: list[Draft], tensors: Sequence[Tensor], out: Tensor, seconds: float
    ) -> Variant:
        target = target_for(out.device)
        with self.budget.paused():
            compile_drafts(target, field)
        nbytes = max(draft.program.arena.nbytes for draft in field)
        keep = self.trial.binder.keep_arena and target.is_host
        arena = (kept_memory.borrow if keep else kept_memory.ArenaMemory)(nbytes, out.device)
        arena[torch.uint8][:nbytes].zero_()  # Zeros stand in for the earlier steps' results.
        race: Race[Variant] = Race(self.stopwatch, self.budget, watches_load=target.is_host)
        deadline = self.budget.spent() + seconds
        for index, draft in enumerate(field):
            if index > 1 and self.budget.spent() > deadline:
                break
            run = functools.partial(Runner(draft.program, out.device), tensors, out, arena)
            race.enter(Candidate(str(draft.variant), "lowered", draft.variant, run))
            if not target.is_host:  # There a first use may take the whole time, and is refunded.
                race.time_newcomers()
        race.run(deadline - self.budget.spent(), rounds=4)
        if keep:
            kept_memory.give_back(arena)
        standings = race.standings()
        return standings[0].payload if standings else field[0].variant
