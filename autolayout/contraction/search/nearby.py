"""Candidates from a neighbouring bucket's plan, which spare a contraction its own search."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from autolayout.contraction.lowerings import has_kernels
from autolayout.contraction.lowerings.lower import Bucket, build, default_recipe
from autolayout.contraction.plan_kernels import retiled
from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.planning.paths import path_seconds
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.runtime.binding import Binder
from autolayout.engine.neighbours import Neighbour
from autolayout.targets.cpu.kernels import toolchain

_NEAR_EACH, _NEAR_ALL = 2, 4  # Buckets, along one label and over all.
_SHORT_SECONDS = 3e-4
_MANY = 3  # With so many neighbours, a short call takes the nearest, however far that is.
_PATH_SLACK = 1.3
_COMPILE_FROM_SECONDS = 2e-3


def guiding(binder: Binder, nearby: Iterable[Neighbour]) -> Neighbour | None:
    """The neighbour whose plan replaces a search, if any."""
    problem, seen = binder.problem, []
    if binder.limited or not problem.is_local():
        return None
    # Fields are sorted as text: operand10 comes before operand2.
    terms = [problem.equation.terms[i] for i in sorted(range(len(problem.operands)), key=str)]
    for neighbour in nearby:
        seen.append(neighbour)
        steps = dict(zip("".join(terms), itertools.chain(*neighbour.steps), strict=True)).values()
        is_near = max(map(abs, steps)) <= _NEAR_EACH and sum(map(abs, steps)) <= _NEAR_ALL
        if is_near and neighbour.was_searched:
            return neighbour
    is_short = len(seen) >= _MANY and binder.runner(Recipe()).seconds < _SHORT_SECONDS
    return seen[0] if is_short else None


def recipes_like(binder: Binder, theirs: Sequence[Recipe], may_compile: bool) -> list[Recipe]:
    """A neighbour's winner and fall-back for these sizes, or else the cost model's choice.

    A short call gets only kernels that are loaded already.
    """
    problem, found = binder.problem, []
    slowest = _PATH_SLACK * path_seconds(problem, binder.torch_path)
    for recipe in theirs:
        if not recipe.steps or path_seconds(problem, recipe.path) > slowest:
            continue
        recipe = replace(recipe, tuned_on=())
        if not has_kernels(recipe):
            found.append(recipe)
        elif may_compile and binder.runner(Recipe()).seconds >= _COMPILE_FROM_SECONDS:
            steps = tuple(replace(step, general=False) for step in recipe.steps)
            found.append(retiled(problem, replace(recipe, steps=steps)))
        elif may_compile:
            loaded = Bucket(problem.sizes, problem.result, frozenset(toolchain.functions))
            steps = tuple(replace(step, general=True) for step in recipe.steps)
            twin = replace(recipe, steps=steps, pieces={})
            found.append(replace(twin, steps=build(problem, twin, loaded).steps))
    return found or [default_recipe(problem, good_paths(problem, binder.torch_path)[0])]
