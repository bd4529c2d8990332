"""The kernels of a plan. They follow from the plan alone, so no other size ever compiles.

A recipe notes the call that it was tuned on. Its kernels are those of that call, which have small
sizes compiled in, and their general twins. `lower.build` holds every other call to these.
"""

from dataclasses import replace

import torch

from autolayout.contraction.arguments import Options
from autolayout.contraction.describe import make_binder
from autolayout.contraction.lowerings import LOWERINGS, has_kernels
from autolayout.contraction.lowerings.lower import Bucket, cheapest, lower, try_variant
from autolayout.contraction.planning.equation import EquationError, parse
from autolayout.contraction.planning.paths import NETWORK_STEPS
from autolayout.contraction.planning.problem import Operand, Problem
from autolayout.contraction.planning.recipe import Recipe, read_recipe
from autolayout.contraction.planning.splitting import effective
from autolayout.contraction.runtime.binding import Binder
from autolayout.engine.plan import Choice
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.spec.tensors import bucket, strides_like
from autolayout.errors import UnfitPlanError, summary
from autolayout.hardware.devices import CPU
from autolayout.layers.steps.builder import Step, StepBuilder
from autolayout.layers.steps.variant import SCALAR, Variant
from autolayout.program.operations import Kernel
from autolayout.support.interrupts import own


def tuned_on(problem: Problem, recipe: Recipe) -> Recipe:
    """The recipe with a note of this call, if it has kernels."""
    layouts = tuple((x.shape, x.strides) for x in problem.wholes)
    return replace(recipe, tuned_on=layouts if has_kernels(recipe) else ())


def as_tuned(problem: Problem, recipe: Recipe) -> Problem:
    """The call that a recipe was tuned on, given any call of its spec."""
    if not recipe.tuned_on:
        return problem
    if len(recipe.tuned_on) != len(problem.wholes):
        raise UnfitPlanError("it was tuned on other operands")
    found = []
    for whole, (shape, strides) in zip(problem.wholes, recipe.tuned_on, strict=True):
        if (
            list(map(bucket, shape)) != list(map(bucket, whole.shape))
            or min(shape + strides, default=0) < 0
            or len(strides) != len(shape)
        ):
            raise UnfitPlanError("it was tuned on other operands")
        found.append(replace(whole, shape=shape, strides=strides))
    *operands, result = found
    try:
        sizes = problem.equation.sizes([operand.shape for operand in operands])
    except EquationError:
        raise UnfitPlanError("it was tuned on other operands") from None
    return replace(problem, operands=tuple(operands), result=result, sizes=sizes)


def bucket_of(binder: Binder, recipe: Recipe) -> Bucket:
    problem = as_tuned(binder.problem, recipe)
    found = Bucket(problem.cut(recipe.split).sizes, problem.result)
    binder = replace(binder, problem=problem, bucket=found)
    twin = replace(recipe, steps=tuple(replace(step, general=True) for step in recipe.steps))
    # Twins would double what a network builds, and its sizes seldom change.
    both = [recipe] if twin == recipe or len(recipe.steps) >= NETWORK_STEPS else [recipe, twin]
    kernels = [kernel for each in both for kernel in binder.runner(each).kernels()]
    return found._replace(kernels=frozenset(kernels))


def retiled(problem: Problem, recipe: Recipe) -> Recipe:
    """The recipe with the tiles that suit this CPU's registers and these sizes."""

    def choose(index: int, builder: StepBuilder, step: Step) -> Variant:
        variant = recipe.steps[index]
        adapted = LOWERINGS[variant.lowering].adapted
        if adapted and variant != SCALAR and try_variant(builder, step, variant):
            variant = adapted(builder, step, variant)
        return variant if try_variant(builder, step, variant) else cheapest(index, builder, step)

    if not has_kernels(recipe):
        return recipe
    chunk = problem.cut(effective(problem, recipe.split))
    return replace(
        recipe, steps=lower(chunk, recipe.path, recipe.widen, choose, None, recipe.pieces).steps
    )


def largest_call(spec: ArgumentSpec, recipe: Recipe) -> Problem:
    """A call of a stored spec: the largest that has the sizes which the recipe compiles in."""
    fields, operands = dict(spec.fields), []
    terms = spec.target.partition("->")[0].split(",")
    equation = parse(spec.target, tuple(map(len, terms)))
    fixed = {x: n for step in recipe.steps for x, n in step.fixed.items()}
    for index, labels in enumerate(equation.terms):
        name = f"operand{index}"
        buckets = [int(n) for n in fields[f"{name}.sizes"].split("x") if n != "scalar"]
        pairs = zip(labels, buckets, strict=True)
        shape = tuple(fixed[x] if 0 < fixed.get(x, 0) <= n < 2 * fixed[x] else n for x, n in pairs)
        strides = strides_like(fields[f"{name}.strides"], shape)
        dtype, memory = getattr(torch, fields[f"{name}.dtype"]), fields.get(f"{name}.memory")
        kind = memory == "conjugate view", memory == "mapped", () if memory == "stored" else None
        operands.append(Operand(labels, shape, strides, dtype, CPU, *kind))
    options = Options(fields["layout"], dtype=getattr(torch, fields["dtype"]))
    return make_binder(equation, tuple(operands), options).problem


def with_note(spec: ArgumentSpec, recipe: Recipe) -> Recipe:
    """A plan of 0.1.0 has no `tuned_on`, and gets one from its spec, if that says enough."""
    is_vague = any("overlap" in x or (n.endswith(".device") and x != "cpu") for n, x in spec.fields)
    if recipe.tuned_on or is_vague or not has_kernels(recipe):
        return recipe
    return tuned_on(largest_call(spec, recipe), recipe)


def kernels_of(spec: ArgumentSpec, choice: Choice, is_foreign: bool) -> frozenset[Kernel]:
    """All that a stored plan can need here. `is_foreign`: its CPU had other vector instructions."""
    try:
        recipe = read_recipe(choice)
        if not has_kernels(recipe):
            return frozenset()
        binder = Binder(largest_call(spec, recipe), recipe.path, False, False)
        binder.validate(recipe)
        recipe = with_note(spec, recipe)
        recipe = retiled(as_tuned(binder.problem, recipe), recipe) if is_foreign else recipe
        return bucket_of(binder, recipe).kernels or frozenset()
    except own(Exception) as error:  # Anyone may have written the spec.
        raise UnfitPlanError(summary(error)) from None
