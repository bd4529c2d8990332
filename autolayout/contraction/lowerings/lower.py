"""Turns a path, and a variant for each of its steps, into a program."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from autolayout.contraction.lowerings import LOWERINGS
from autolayout.contraction.lowerings.builder import Builder, Step, View
from autolayout.contraction.lowerings.operation_costs import program_seconds
from autolayout.contraction.lowerings.operations import Program
from autolayout.contraction.planning.costs import has_fast_half
from autolayout.contraction.planning.paths import Path, walk
from autolayout.contraction.planning.problem import HALF_DTYPES, Operand, Problem, widened
from autolayout.contraction.planning.recipe import Recipe, Variant
from autolayout.errors import UnfitPlanError
from autolayout.kernels.toolchain import Kernel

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
    problem: Problem, path: Path, widen: bool, choose: Chooser, bucket: Bucket | None = None
) -> Program:
    """Build the steps of `path`, each with the variant that `choose` gives."""
    assert problem.dtype is not None
    builder = Builder(
        problem,
        widened(problem.dtype) if widen else problem.dtype,
        bucket.usual if bucket else None,
    )
    target = _result_view(problem)
    if bucket is not None and target.dtype == builder.dtype:
        # Torch's path, and with it the result's order, may change within a bucket.
        then = bucket.result.live_strides()
        order = sorted(target.strides, key=lambda label: -then.get(label, 0))
        target = target if order == target.order(order) else builder.new(order)
    _finish(builder, _lower_steps(builder, path, choose, target))
    return builder.program()


def _result_view(problem: Problem) -> View:
    return View(len(problem.operands), problem.result.live_strides(), problem.result.dtype)


def _lower_steps(builder: Builder, path: Path, choose: Chooser, result: View | None) -> View:
    problem = builder.problem
    live = problem.live_strides()
    views = [View(i, live[i], operand.dtype) for i, operand in enumerate(problem.operands)]
    for index, labels in enumerate(walk(live, problem.result.labels, path)):
        for number in labels.numbers:
            if number < len(live) and (
                problem.operands[number].lazy or views[number].dtype != problem.dtype
            ):
                views[number] = builder.converted(views[number], problem.dtype)
        writes_result = (
            index == len(path) - 1
            and result is not None
            and result.dtype == builder.dtype
            and result.strides.keys() == labels.output
        )
        inputs = tuple([views[number] for number in labels.numbers])
        step = Step(inputs, labels.output, result if writes_result else None)
        variant = choose(index, builder, step)
        views.append(LOWERINGS[variant.lowering].emit(builder, step, variant))
        builder.steps.append(variant)
    return views[-1]


def _finish(builder: Builder, last: View) -> None:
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


def ranked_variants(builder: Builder, step: Step, compiled: bool = False) -> list[Draft]:
    """The compiled or the uncompiled ways to make a step, the cost model's favourite first."""
    drafts = [
        try_variant(builder, step, variant)
        for lowering in LOWERINGS.values()
        if lowering.compiled == compiled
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
    does too, or if it is unfit for these sizes, the cheapest uncompiled variant makes the step.
    """

    def first_that_fits(index: int, builder: Builder, step: Step) -> Variant:
        for variant in (recipe.steps[index], replace(recipe.steps[index], general=True)):
            draft = try_variant(builder, step, variant)
            if draft and (bucket is None or bucket.has(draft.program)):
                return variant
        return cheapest(index, builder, step)

    with contextlib.suppress(UnfitPlanError):
        program = lower(problem, recipe.path, recipe.widen, lambda i, *_: recipe.steps[i], bucket)
        if bucket is None or bucket.has(program):
            return program
    return lower(problem, recipe.path, recipe.widen, first_that_fits, bucket)


def free_order(problem: Problem, path: Path) -> tuple[int, ...]:
    """The order of the result's dimensions that the last step would choose for itself."""
    dtype = problem.result.dtype
    builder = Builder(problem, widened(dtype) if default_widen(problem) else dtype)
    last = _lower_steps(builder, path, cheapest, None)
    labels = problem.result.labels
    return tuple(sorted(range(len(labels)), key=lambda d: -last.strides.get(labels[d], 1 << 62)))
