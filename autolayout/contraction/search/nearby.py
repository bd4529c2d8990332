"""Candidates from a neighbouring bucket's plan, which spare a contraction its own search."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from autolayout.contraction.lowerings import has_kernels
from autolayout.contraction.lowerings.lower import Bucket, build, default_recipe
from autolayout.contraction.plan_kernels import retiled
from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.planning.paths import path_seconds
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.runtime.binding import Binder
from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import Decision

_SHORT_SECONDS = 3e-4
_MANY = 3  # With so many neighbours, a short call takes the nearest, however far that is.
_PATH_SLACK = 1.3
_COMPILE_FROM_SECONDS = 2e-3


def guiding(binder: Binder, nearby: Nearby) -> Decision | None:
    """The decision of a neighbour that replaces a search, if any."""
    if binder.limited or not binder.problem.is_local():
        return None
    if guide := nearby.guide():
        return guide
    nearest = list(itertools.islice(nearby, _MANY))
    is_short = len(nearest) == _MANY and binder.runner(Recipe()).seconds < _SHORT_SECONDS
    return nearest[0].decision if is_short else None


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
        elif may_compile and not recipe.joined:
            loaded = Bucket(problem.sizes, problem.result, frozenset(problem.target.loaded()))
            steps = tuple(replace(step, general=True) for step in recipe.steps)
            twin = replace(recipe, steps=steps, pieces={})
            found.append(replace(twin, steps=build(problem, twin, loaded).steps))
    return found or [default_recipe(problem, good_paths(problem, binder.torch_path)[0])]
