"""Turns a path, and a variant for each of its steps, into a program."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from autolayout.contraction.lowerings import Lowered, with_operands
from autolayout.contraction.planning.costs import rates_of, widens
from autolayout.contraction.planning.paths import Path, walk
from autolayout.contraction.planning.problem import Operand, Problem
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.splitting import Split, chunk_count, effective
from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.builder import Step, StepBuilder, View
from autolayout.layers.steps.variant import Variant
from autolayout.program.costs import program_seconds
from autolayout.program.operations import Dim, Kernel, Pieces
from autolayout.program.program import Program, Role
from autolayout.program.windows import Window
from autolayout.support.dtypes import widened
from autolayout.targets.target import Target

Chooser = Callable[[int, StepBuilder, Step], Variant]


class Draft(NamedTuple):
    """A variant of one step, with the program of that step alone and its cost."""

    variant: Variant
    program: Program
    seconds: float


class Bucket(NamedTuple):
    """What keeps all the calls of one plan on the same few kernels."""

    usual: dict[str, int]  # The sizes that it was tuned on.
    result: Operand  # As it was then.
    kernels: frozenset[Kernel] | None = None  # Those that it may use; None while they are sought.

    def has(self, target: Target, program: Program) -> bool:
        return self.kernels is None or self.kernels.issuperset(target.kernels(program))


def lower(
    problem: Problem,
    path: Path,
    widen: bool,
    choose: Chooser,
    bucket: Bucket | None = None,
    pieces: Split | None = None,
) -> Lowered:
    """Build the steps of `path`, each with the variant that `choose` gives.

    With `pieces`, the steps that do not depend on their labels come first, and are made once.
    """
    assert problem.dtype is not None
    builder = _builder(problem, widened(problem.dtype) if widen else problem.dtype, bucket)
    steps = _Steps(problem, builder, path, choose)
    if sizes := effective(problem, pieces or {}):
        moving = steps.depending_on(sizes)
        steps.lower(builder, [i for i in range(len(path)) if i not in moving], None)
        piece = _for_piece(problem, builder, sizes)
        _finish(piece, steps.lower(piece, sorted(moving), piece.result))
        builder.emit(_as_pieces(problem, builder, piece, sizes))
    else:
        target = builder.result
        if bucket is not None and target.dtype == builder.dtype:
            # Torch's path, and with it the result's order, may change within a bucket.
            then = bucket.result.live_strides()
            order = sorted(target.strides, key=lambda label: -then.get(label, 0))
            target = target if order == target.order(order) else builder.new(order)
        _finish(builder, steps.lower(builder, range(len(path)), target))
    program = builder.finish(problem.equation.name)
    return Lowered(
        program, builder.dtype, steps.variants(), tuple(builder.buffers), builder.copied_bytes
    )


def _builder(problem: Problem, dtype: torch.dtype, bucket: Bucket | None = None) -> StepBuilder:
    program, result = with_operands(problem), problem.result
    view = View(
        program.buffer(Role.RESULT, result.window()).slot, result.live_strides(), result.dtype
    )
    lazy = frozenset([slot for slot, operand in enumerate(problem.operands) if operand.lazy])
    sizes, usual = problem.sizes, bucket.usual if bucket else problem.sizes
    lowerings, rates = problem.target.lowerings[Step], rates_of(problem, dtype)
    return StepBuilder(
        program, lowerings, sizes, usual, view, problem.dtype or dtype, dtype, rates, lazy
    )


def _for_piece(problem: Problem, builder: StepBuilder, sizes: Split) -> StepBuilder:
    """A builder for what one thread does for one piece."""
    piece, part = builder.fork(), replace(problem.cut(sizes), threads=1)
    piece.is_piece, piece.sizes, piece.rates = True, part.sizes, rates_of(part, builder.dtype)
    piece.usual = {x: min(n, sizes.get(x, n)) for x, n in builder.usual.items()}
    piece.result = replace(builder.result, strides=part.result.live_strides())
    return piece


class _Steps:
    """The steps of a path, with the views that those lowered so far have made."""

    def __init__(self, problem: Problem, builder: StepBuilder, path: Path, choose: Chooser) -> None:
        self._live, self._choose = problem.live_strides(), choose
        self._steps = list(walk(self._live, problem.result.labels, path))
        self._made: dict[int, View] = {}
        self._variants: dict[int, Variant] = {}
        order = builder.result.order(self._steps[-1].output)
        lasting = [*(step.output for step in self._steps), *order]
        builder.lifetimes = {label: n for n, labels in enumerate(lasting) for label in labels}

    def variants(self) -> tuple[Variant, ...]:
        return tuple([self._variants[index] for index in range(len(self._steps))])

    def depending_on(self, labels: Split) -> set[int]:
        """For labels of the result, which no step sums. The last step writes it in any case."""
        found = {i for i, step in enumerate(self._steps) if not step.output.isdisjoint(labels)}
        return found | {len(self._steps) - 1}

    def lower(
        self, builder: StepBuilder, indices: Iterable[int], result: View | None
    ) -> View | None:
        """Returns the output of the last."""
        made, gone = None, {label for label, size in builder.sizes.items() if size == 1}
        for index in indices:
            labels = self._steps[index]
            inputs = tuple([self._input(builder, number, gone) for number in labels.numbers])
            output = labels.output - gone
            writes_result = (
                index == len(self._steps) - 1
                and result is not None
                and result.dtype == builder.dtype
                and result.strides.keys() == output
            )
            step = Step(inputs, output, result if writes_result else None)
            variant = self._variants[index] = self._choose(index, builder, step)
            made = builder.lower(step, variant)
            self._made[len(self._live) + index] = made
        return made

    def _input(self, builder: StepBuilder, number: int, gone: set[str]) -> View:
        if number >= len(self._live):
            return self._made.pop(number)
        strides = {x: stride for x, stride in self._live[number].items() if x not in gone}
        view = View(number, strides, builder.program.buffers[number].dtype)
        is_ready = view.dtype == builder.stored_dtype and number not in builder.lazy
        return view if is_ready else builder.converted(view, builder.stored_dtype)


def _as_pieces(problem: Problem, builder: StepBuilder, piece: StepBuilder, sizes: Split) -> Pieces:
    """The piece's own buffers get an arena of their own, of which each thread has a copy."""
    if not problem.keeps(sizes):
        raise UnfitPlanError("its pieces are not of the result")
    launches = [problem.target.as_launch(piece, each) for each in piece.program.operations]
    own = piece.program.arena(first=len(builder.program.buffers))
    room = builder.program.new((problem.threads, own.nbytes), torch.uint8)

    def placed(x: Window | None) -> Window | None:
        if x is None or x.slot not in own.starts:
            return x
        return x._replace(slot=room.slot, offset=own.starts[x.slot] // x.dtype.itemsize)

    launches = [each._replace(windows=tuple(map(placed, each.windows))) for each in launches]
    strides = [x.live_strides() for x in problem.wholes]
    loops = [
        (Dim(x, problem.sizes[x], tuple([each.get(x, 0) for each in strides])), sizes[x])
        for x in builder.result.order(sizes)
    ]
    builder.program.margin = piece.program.margin
    builder.copied_bytes += piece.copied_bytes * chunk_count(problem, sizes)
    return Pieces(tuple(launches), tuple(loops), room)


def _finish(builder: StepBuilder, last: View | None) -> None:
    assert last is not None
    if last.slot != builder.result.slot:
        builder.copy(last, builder.result)


def try_variant(builder: StepBuilder, step: Step, variant: Variant) -> Draft | None:
    """The step alone, with the copy into its target if it needs one. None if it is unfit."""
    fork = builder.fork()
    try:
        made = fork.lower(step, variant)
    except UnfitPlanError:
        return None
    if step.target is not None:
        _finish(fork, made)
    program = fork.finish()
    return Draft(variant, program, program_seconds(program, builder.rates))


def ranked_variants(
    builder: StepBuilder, step: Step, compiled: bool = False, leaving: str = ""
) -> list[Draft]:
    """The compiled or the uncompiled ways to make a step, the cost model's favourite first."""
    drafts = [
        try_variant(builder, step, variant)
        for name, lowering in builder.lowerings.items()
        if lowering.compiled == compiled and name != leaving
        for variant in lowering.variants(builder, step)
    ]
    return sorted(filter(None, drafts), key=lambda draft: draft.seconds)


def cheapest(index: int, builder: StepBuilder, step: Step) -> Variant:
    return ranked_variants(builder, step)[0].variant


def default_recipe(problem: Problem, path: Path) -> Recipe:
    """The cost model's uncompiled choice for each step."""
    widen = widens(problem, problem.dtype)
    return Recipe(path, lower(problem, path, widen, cheapest).steps, widen)


def build(problem: Problem, recipe: Recipe, bucket: Bucket | None = None) -> Lowered:
    """The program of a recipe.

    A variant that needs a kernel which is not the bucket's gives way to its general twin. If that
    does too, or if it is unfit for these sizes, the cheapest uncompiled variant makes the step,
    and the result is not made in pieces.
    """

    def first_that_fits(index: int, builder: StepBuilder, step: Step) -> Variant:
        for variant in (recipe.steps[index], replace(recipe.steps[index], general=True)):
            draft = try_variant(builder, step, variant)
            if draft and (bucket is None or bucket.has(problem.target, draft.program)):
                return variant
        return cheapest(index, builder, step)

    def as_stored(index: int, builder: StepBuilder, step: Step) -> Variant:
        return recipe.steps[index]

    if recipe.joined and (joiner := problem.target.joiner):
        with contextlib.suppress(UnfitPlanError):
            whole = (tuple(range(len(problem.operands))),)
            lowered = lower(problem, whole, recipe.widen, lambda *_: Variant(joiner), bucket)
            if bucket is None or bucket.has(problem.target, lowered.program):
                return lowered
    for choose in (as_stored, first_that_fits)[: 1 + bool(recipe.pieces)]:
        with contextlib.suppress(UnfitPlanError):
            lowered = lower(problem, recipe.path, recipe.widen, choose, bucket, recipe.pieces)
            if bucket is None or bucket.has(problem.target, lowered.program):
                return lowered
    return lower(problem, recipe.path, recipe.widen, first_that_fits, bucket)


def free_order(problem: Problem, path: Path) -> tuple[int, ...]:
    """The order of the result's dimensions that the last step would choose for itself."""
    dtype = problem.result.dtype
    builder = _builder(problem, widened(dtype) if widens(problem, problem.dtype) else dtype)
    last = _Steps(problem, builder, path, cheapest).lower(builder, range(len(path)), None)
    assert last is not None
    labels = problem.result.labels
    return tuple(sorted(range(len(labels)), key=lambda d: -last.strides.get(labels[d], 1 << 62)))
