"""Torch's own operator on copies in float32, for a CPU that is slow in 16 bits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.layouts import restorer
from autolayout.operators.rules.relayout import require_proposed
from autolayout.operators.site import Made, Site, Strategy
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.torch_api.cover import resuming


def widening(
    check: Callable[[Sequence[Tensor]], None] = lambda tensors: None, nests: bool = False
) -> Strategy:
    """For an operator whose tensors and results all have one dtype.

    `check` raises `DeclinedError` for arguments on which the kernels of two dtypes may disagree.
    With `nests`, the operator in float32 gets a plan of its own.
    """

    def propose(site: Site) -> list[Recipe]:
        dtype, *others = {x.dtype for x in site.tensors.values()}
        return [Recipe()] * (site.target.is_host and dtype in HALF_DTYPES and not others)

    def bind(site: Site, recipe: Recipe) -> Made:
        require_proposed(recipe, propose(site))
        call = functools.partial(resuming, site.caller()) if nests else site.caller()
        restore = restorer(site, recipe.results, False)

        def run(*given: Tensor) -> Any:
            check(given)
            made, dtype = call(*[x.float() for x in given]), given[0].dtype
            if isinstance(made, Tensor):
                return restore(made.to(dtype))
            return restore([None if x is None else x.to(dtype) for x in made])

        return Made(run, torch.float32.itemsize * sum(x.numel() for x in site.tensors.values()))

    return Strategy("widened", propose, bind, nests=nests)
