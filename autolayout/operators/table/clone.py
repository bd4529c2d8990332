"""Copies into another order, which `contiguous` and `reshape` make."""

from collections.abc import Iterator

import torch

from autolayout.errors import UnsuitedError
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.layouts import copier, copy_kernels
from autolayout.operators.rules.relayout import with_and_without_kernels
from autolayout.operators.site import Made, Operator, Site, Strategy, larger_than
from autolayout.support.strides import is_dense_in, memory_order


def _propose(site: Site) -> Iterator[Recipe]:
    x, wanted = site["self"], site["memory_format"]
    if wanted in (None, torch.preserve_format):
        is_straight = is_dense_in(x, memory_order(x))
    else:
        is_straight = x.is_contiguous(memory_format=wanted)
    if site.target.is_host and not is_straight:
        yield from with_and_without_kernels(site, x.dtype)


def _bind(site: Site, recipe: Recipe) -> Made:
    (order,) = recipe.results
    if not site.target.is_host or order is None or len(order) != site["self"].dim():
        raise UnsuitedError
    copy = copier(site, site["self"], order, recipe.compiled)
    return Made(copy, kernels=copy_kernels(site, recipe.compiled))


OPERATORS = [Operator("clone", larger_than(1 << 17), (Strategy("blocked", _propose, _bind),))]
