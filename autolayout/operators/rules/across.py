"""Arg-reductions and scans by a kernel that is vectorised across their axis."""

from collections.abc import Iterator

from autolayout.operators.recipe import Recipe
from autolayout.operators.rules import scheduled
from autolayout.operators.rules.layouts import copy_kernels
from autolayout.operators.rules.moved_axis import axis_of
from autolayout.operators.rules.relayout import require_proposed
from autolayout.operators.site import Made, Site, Strategy
from autolayout.program.windows import without_ones
from autolayout.targets.cpu.routines import across as kernel


def across(task: kernel.Task) -> Strategy:
    def propose(site: Site) -> Iterator[Recipe]:
        dim, x = axis_of(site), scheduled.start(site, True)[1]["self"]
        keeps_dtype = site.values.get("dtype") in (None, x.dtype)
        if site.on_cpu and dim is not None and keeps_dtype and kernel.order_for(x, dim):
            yield Recipe(compiled=True)

    def bind(site: Site, recipe: Recipe) -> Made:
        require_proposed(recipe, propose(site))
        schedule, windows = scheduled.start(site, True)
        x, dim = windows["self"], axis_of(site) or 0
        results = kernel.emit(schedule, x, dim, kernel.order_for(x, dim) or (), task)
        if site.values.get("keepdim") is False:
            results = [without_ones(window, dim, 1) for window in results]
        made = scheduled.finish(site, schedule, results, recipe.results)
        has_indices = task.kind != kernel.RUNNING_SUM
        return made._replace(kernels=made.kernels | copy_kernels(site, True, has_indices))

    return Strategy("across", propose, bind)
