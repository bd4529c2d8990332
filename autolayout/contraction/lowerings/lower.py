"""Turns a path, and a variant for each of its steps, into a program."""

from collections.abc import Callable
from typing import NamedTuple

from autolayout.contraction.lowerings import LOWERINGS
from autolayout.contraction.lowerings.builder import Builder, Step, View
from autolayout.contraction.lowerings.operation_costs import program_seconds
from autolayout.contraction.lowerings.operations import Program
from autolayout.contraction.planning.costs import has_fast_half
from autolayout.contraction.planning.paths import Path, walk
from autolayout.contraction.planning.problem import HALF_DTYPES, Problem, widened
from autolayout.contraction.planning.recipe import Recipe, Variant
from autolayout.errors import UnfitPlanError

Chooser = Callable[[int, Builder, Step], Variant]


class Draft(NamedTuple):
    """A variant of one step, with the program of that step alone and its cost."""

    variant: Variant
    program: Program
    seconds: float


def lower(problem: Problem, path: Path, widen: bool, choose: Chooser) -> Program:
    """Build the steps of `path`, each with the variant that `choose` gives."""
    builder, last = _lower_steps(problem, path, widen, choose, _result_view(problem))
    _finish(builder, last)
    return builder.program()


def _result_view(problem: Problem) -> View:
    return View(len(problem.operands), problem.result.live_strides(), problem.result.dtype)


def _lower_steps(
    problem: Problem, path: Path, widen: bool, choose: Chooser, result: View | None
) -> tuple[Builder, View]:
    assert problem.dtype is not None
    builder = Builder(problem, widened(problem.dtype) if widen else problem.dtype)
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
    return builder, views[-1]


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


def build(problem: Problem, recipe: Recipe) -> Program:
    """The program of a recipe. A variant that is unfit for these sizes gives way to another."""

    def fit_or_cheapest(index: int, builder: Builder, step: Step) -> Variant:
        variant = recipe.steps[index]
        return variant if try_variant(builder, step, variant) else cheapest(index, builder, step)

    try:
        return lower(problem, recipe.path, recipe.widen, lambda i, _, __: recipe.steps[i])
    except UnfitPlanError:
        return lower(problem, recipe.path, recipe.widen, fit_or_cheapest)


def free_order(problem: Problem, path: Path) -> tuple[int, ...]:
    """The order of the result's dimensions that the last step would choose for itself."""
    _, last = _lower_steps(problem, path, default_widen(problem), cheapest, None)
    labels = problem.result.labels
    return tuple(sorted(range(len(labels)), key=lambda d: -last.strides.get(labels[d], 1 << 62)))
