"""Turns a path, and a variant for each of its steps, into a program."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from autolayout.contraction.lowerings import LOWERINGS
from autolayout.contraction.planning.costs import has_fast_half
from autolayout.contraction.planning.paths import Path, walk
from autolayout.contraction.planning.problem import HALF_DTYPES, Operand, Problem, widened
from autolayout.contraction.planning.recipe import Recipe, Variant
from autolayout.contraction.planning.splitting import Split, chunk_count, effective
from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.builder import Builder, Step, View
from autolayout.program.costs import program_seconds
from autolayout.program.operations import Dim, Pieces, Program
from autolayout.targets.cpu.kernels.toolchain import Kernel
from autolayout.targets.cpu.steps import indexed

Chooser = Callable[[int, Builder, Step], Variant]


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

    def has(self, program: Program) -> bool:
        return self.kernels is None or self.kernels.issuperset(program.kernels())


def lower(
    problem: Problem,
    path: Path,
    widen: bool,
    choose: Chooser,
    bucket: Bucket | None = None,
    pieces: Split | None = None,
) -> Program:
    """Build the steps of `path`, each with the variant that `choose` gives.

    With `pieces`, the steps that do not depend on their labels come first, and are made once.
    """
    assert problem.dtype is not None
    builder = Builder(
        problem,
        widened(problem.dtype) if widen else problem.dtype,
        bucket.usual if bucket else None,
    )
    steps = _Steps(builder, path, choose)
    if sizes := effective(problem, pieces or {}):
        moving = steps.depending_on(sizes)
        steps.lower(builder, [i for i in range(len(path)) if i not in moving], None)
        piece = builder.for_piece(sizes)
        _finish(piece, steps.lower(piece, sorted(moving), _result_view(piece.problem)))
        builder.emit(_as_pieces(builder, piece, sizes))
        return builder.program()._replace(steps=steps.variants())
    target = _result_view(problem)
    if bucket is not None and target.dtype == builder.dtype:
        # Torch's path, and with it the result's order, may change within a bucket.
        then = bucket.result.live_strides()
        order = sorted(target.strides, key=lambda label: -then.get(label, 0))
        target = target if order == target.order(order) else builder.new(order)
    _finish(builder, steps.lower(builder, range(len(path)), target))
    return builder.program()._replace(steps=steps.variants())


def _result_view(problem: Problem) -> View:
    return View(len(problem.operands), problem.result.live_strides(), problem.result.dtype)


class _Steps:
    """The steps of a path, with the views that those lowered so far have made."""

    def __init__(self, builder: Builder, path: Path, choose: Chooser) -> None:
        problem = builder.problem
        self._live, self._choose = problem.live_strides(), choose
        self._steps = list(walk(self._live, problem.result.labels, path))
        self._made: dict[int, View] = {}
        self._variants: dict[int, Variant] = {}
        order = _result_view(problem).order(self._steps[-1].output)
        lasting = [*(step.output for step in self._steps), *order]
        builder.lifetimes = {label: n for n, labels in enumerate(lasting) for label in labels}

    def variants(self) -> tuple[Variant, ...]:
        return tuple([self._variants[index] for index in range(len(self._steps))])

    def depending_on(self, labels: Split) -> set[int]:
        """For labels of the result, which no step sums. The last step writes it in any case."""
        found = {i for i, step in enumerate(self._steps) if not step.output.isdisjoint(labels)}
        return found | {len(self._steps) - 1}

    def lower(self, builder: Builder, indices: Iterable[int], result: View | None) -> View | None:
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
            made = LOWERINGS[variant.lowering].emit(builder, step, variant)
            self._made[len(self._live) + index] = made
        return made

    def _input(self, builder: Builder, number: int, gone: set[str]) -> View:
        if number >= len(self._live):
            return self._made.pop(number)
        problem, operand = builder.problem, builder.problem.operands[number]
        strides = {x: stride for x, stride in self._live[number].items() if x not in gone}
        view = View(number, strides, operand.dtype)
        is_ready = operand.dtype == problem.dtype and not operand.lazy
        return view if is_ready else builder.converted(view, problem.dtype)


def _as_pieces(builder: Builder, piece: Builder, sizes: Split) -> Pieces:
    problem = builder.problem
    if not sizes.keys() <= set(problem.result.labels):
        raise UnfitPlanError("its pieces are not of the result")
    launches = tuple([indexed.as_launch(piece, operation) for operation in piece.operations])
    strides = [x.live_strides() for x in (*problem.operands, problem.result)]
    loops = [
        (Dim(x, problem.sizes[x], tuple([each.get(x, 0) for each in strides])), sizes[x])
        for x in _result_view(problem).order(sizes)
    ]
    room = piece.workspace_bytes - piece.floor
    builder.workspace_bytes += problem.threads * room
    builder.copied_bytes += piece.copied_bytes * chunk_count(problem, sizes)
    return Pieces(launches, tuple(loops), problem.threads, piece.floor, room)


def _finish(builder: Builder, last: View | None) -> None:
    assert last is not None
    if last.slot != builder.result_slot:
        builder.copy(last, _result_view(builder.problem))


def try_variant(builder: Builder, step: Step, variant: Variant) -> Draft | None:
    """The step alone, with the copy into its target if it needs one. None if it is unfit."""
    fork = builder.fork()
    try:
        made = LOWERINGS[variant.lowering].emit(fork, step, variant)
    except UnfitPlanError:
        return None
    if step.target is not None:
        _finish(fork, made)
    program = fork.program()
    return Draft(variant, program, program_seconds(program))


def ranked_variants(
    builder: Builder, step: Step, compiled: bool = False, leaving: str = ""
) -> list[Draft]:
    """The compiled or the uncompiled ways to make a step, the cost model's favourite first."""
    drafts = [
        try_variant(builder, step, variant)
        for name, lowering in LOWERINGS.items()
        if lowering.compiled == compiled and name != leaving
        for variant in lowering.variants(builder, step)
    ]
    return sorted(filter(None, drafts), key=lambda draft: draft.seconds)


def cheapest(index: int, builder: Builder, step: Step) -> Variant:
    return ranked_variants(builder, step)[0].variant


def default_widen(problem: Problem) -> bool:
    dtype = problem.dtype
    return dtype in HALF_DTYPES and not has_fast_half(problem.device.type, dtype)


def default_recipe(problem: Problem, path: Path) -> Recipe:
    """The cost model's uncompiled choice for each step."""
    widen = default_widen(problem)
    return Recipe(path, lower(problem, path, widen, cheapest).steps, widen)


def build(problem: Problem, recipe: Recipe, bucket: Bucket | None = None) -> Program:
    """The program of a recipe.

    A variant that needs a kernel which is not the bucket's gives way to its general twin. If that
    does too, or if it is unfit for these sizes, the cheapest uncompiled variant makes the step,
    and the result is not made in pieces.
    """

    def first_that_fits(index: int, builder: Builder, step: Step) -> Variant:
        for variant in (recipe.steps[index], replace(recipe.steps[index], general=True)):
            draft = try_variant(builder, step, variant)
            if draft and (bucket is None or bucket.has(draft.program)):
                return variant
        return cheapest(index, builder, step)

    def as_stored(index: int, builder: Builder, step: Step) -> Variant:
        return recipe.steps[index]

    for choose in (as_stored, first_that_fits)[: 1 + bool(recipe.pieces)]:
        with contextlib.suppress(UnfitPlanError):
            program = lower(problem, recipe.path, recipe.widen, choose, bucket, recipe.pieces)
            if bucket is None or bucket.has(program):
                return program
    return lower(problem, recipe.path, recipe.widen, first_that_fits, bucket)


def free_order(problem: Problem, path: Path) -> tuple[int, ...]:
    """The order of the result's dimensions that the last step would choose for itself."""
    dtype = problem.result.dtype
    builder = Builder(problem, widened(dtype) if default_widen(problem) else dtype)
    last = _Steps(builder, path, cheapest).lower(builder, range(len(path)), None)
    assert last is not None
    labels = problem.result.labels
    return tuple(sorted(range(len(labels)), key=lambda d: -last.strides.get(labels[d], 1 << 62)))
