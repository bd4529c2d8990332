"""Arg-reductions and scans by a kernel that is vectorised across their axis."""

from collections.abc import Iterator

from autolayout.layers.across import RUNNING_SUM, Across, Task
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules import programs
from autolayout.operators.rules.layouts import copy_kernels
from autolayout.operators.rules.moved_axis import axis_of
from autolayout.operators.rules.relayout import require_proposed
from autolayout.operators.site import Made, Site, Strategy
from autolayout.program.windows import without_ones


def across(task: Task) -> Strategy:
    def propose(site: Site) -> Iterator[Recipe]:
        dim, (builder, windows) = axis_of(site), programs.start(site, True)
        keeps_dtype = site.values.get("dtype") in (None, site["self"].dtype)
        layer = Across(windows["self"], dim or 0, task)
        if dim is not None and keeps_dtype and site.target.lowering_for(builder, layer):
            yield Recipe(compiled=True)

    def bind(site: Site, recipe: Recipe) -> Made:
        require_proposed(recipe, propose(site))
        builder, windows = programs.start(site, True)
        x, dim = windows["self"], axis_of(site) or 0
        results = site.target.emit(builder, Across(x, dim, task))
        if site.values.get("keepdim") is False:
            results = [without_ones(window, dim, 1) for window in results]
        made = programs.finish(site, builder, results, recipe.results)
        has_indices = task.kind != RUNNING_SUM
        return made._replace(kernels=made.kernels | copy_kernels(site, True, has_indices))

    return Strategy("across", propose, bind)
