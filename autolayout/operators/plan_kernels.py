"""The kernels of an operator's plan. They follow from the plan alone, so no other size compiles."""

import math
from typing import Any

import torch

from autolayout.engine.plan import Choice
from autolayout.engine.recipes import parse_recipe
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.errors import UnfitPlanError, summary
from autolayout.hardware.devices import CPU
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.layouts import kernels_to_copy
from autolayout.operators.site import Site, stand_in, with_tensors
from autolayout.operators.table import TABLE
from autolayout.program.operations import Kernel
from autolayout.support.interrupts import own


def kernels_at(site: Site) -> frozenset[Kernel]:
    """What any compiled candidate may need for some size."""
    dtype = next(iter(site.tensors.values())).dtype
    return kernels_to_copy(site.target, dtype, bool(site.steady))


def note_of(site: Site) -> dict[str, Any]:
    """The arguments as JSON. What JSON cannot hold has no say in any kernel."""

    def described(x: torch.Tensor) -> dict[str, Any]:
        dtype = str(x.dtype).removeprefix("torch.")
        return {"shape": list(x.shape), "strides": list(x.stride()), "dtype": dtype}

    def as_json(value: Any) -> Any:
        is_number = isinstance(value, float) and math.isfinite(value)
        return value if is_number or isinstance(value, int | str | list | dict) else None

    return {name: as_json(value) for name, value in with_tensors(site.values, described).items()}


def _read(value: Any) -> Any:
    if isinstance(value, dict):
        return stand_in(value["shape"], value["strides"], vars(torch)[value["dtype"]])
    return [_read(item) for item in value] if isinstance(value, list) else value


def kernels_of(spec: ArgumentSpec, choice: Choice) -> frozenset[Kernel]:
    """All that a stored plan can need here."""
    operator = TABLE.get(spec.target.removeprefix("aten."))
    strategy = operator and operator.strategy(choice.strategy)
    if not (operator and strategy and choice.recipe.get("compiled")):
        return frozenset()
    try:
        recipe = parse_recipe(Recipe, choice)
        values = {x.name: _read(recipe.tuned_on[x.name]) for x in operator.parameters}
        steady = frozenset(x for x in operator.weights if f"{x}.steady" in dict(spec.fields))
        site = Site(operator, values, CPU, steady)
        return strategy.bind(site, recipe).kernels | kernels_at(site)
    except own(Exception) as error:  # Anyone may have written the plan.
        raise UnfitPlanError(summary(error)) from None
