"""Reads and writes at a list of indices, by another of torch's operators that does the same.

`index_select` and its relatives copy a slice for each index, which is slow for strided slices.
`gather` and `scatter` take an index for each element, and are slow for contiguous ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.errors import DeclinedError, UnsuitedError
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.layouts import restorer
from autolayout.operators.site import Made, Site, Strategy
from autolayout.support.strides import is_dense_in, memory_order
from autolayout.torch_api.tensors import storage_id


class Along(NamedTuple):
    """A call that takes one list of indices along one axis of `self`."""

    dim: int
    indices: str  # The names of tensors.
    source: str | None = None
    adds: bool = False


def _is_valid(site: Site, along: Along) -> bool:
    x, index = site["self"], site.tensors[along.indices]
    if not site.target.is_host or index.dim() != 1 or index.dtype != torch.int64 or x.dim() < 2:
        return False
    if along.source is None:
        return True
    source = site[along.source]
    is_exact = x.itemsize > 2 or not along.adds  # Half precision is summed in several ways.
    fits = source.shape == _shape(site, along) and source.dtype == x.dtype
    return fits and is_exact and is_dense_in(x, memory_order(x))


def _shape(site: Site, along: Along) -> tuple[int, ...]:
    shape = list(site["self"].shape)
    shape[along.dim] = len(site.tensors[along.indices])
    return tuple(shape)


def _by_slices(x: Tensor, along: Along, index: Tensor, source: Tensor | None) -> Tensor:
    if source is None:
        return x.index_select(along.dim, index)
    return (x.index_add_ if along.adds else x.index_copy_)(along.dim, index, source)


def _by_elements(x: Tensor, along: Along, index: Tensor, source: Tensor | None) -> Tensor:
    shape = [*x.shape[: along.dim], len(index), *x.shape[along.dim + 1 :]]
    index = index.view(-1, *[1] * (x.dim() - 1 - along.dim)).expand(shape)
    if source is None:
        return x.gather(along.dim, index)
    return (x.scatter_add_ if along.adds else x.scatter_)(along.dim, index, source)


def _strategy(name: str, apply: Any, read: Callable[[Site], Along | None]) -> Strategy:
    def propose(site: Site) -> list[Recipe]:
        along = read(site)
        return [Recipe()] if along is not None and _is_valid(site, along) else []

    def bind(site: Site, recipe: Recipe) -> Made:
        if (along := read(site)) is None or not _is_valid(site, along):
            raise UnsuitedError
        at, size = site.position(along.indices), site["self"].size(along.dim)
        in_place, restore = bool(site.operator.written), restorer(site, recipe.results, False)

        def run(x: Tensor, *others: Tensor) -> Any:
            index, source = others[at - 1], others[-1] if along.source else None
            # No write may come before an error, and only some operators count from the end.
            low, high = index.aminmax()
            if int(low) < 0 or int(high) >= size:
                raise DeclinedError("an index is negative or out of range")
            if source is None or not in_place:
                return restore(apply(x if source is None else x.clone(), along, index, source))
            if storage_id(x) in map(storage_id, others):
                raise DeclinedError("it reads what it writes")
            return apply(x, along, index, source)

        return Made(run)

    return Strategy(name, propose, bind)


def by_slices(read: Callable[[Site], Along | None]) -> Strategy:
    return _strategy("by_slices", _by_slices, read)


def by_elements(read: Callable[[Site], Along | None]) -> Strategy:
    return _strategy("by_elements", _by_elements, read)


def only_index(site: Site) -> tuple[int, str] | None:
    """The axis and the name of the tensor in `indices`, if there is just one."""
    found = [(at, f"indices#{at}") for at, x in enumerate(site["indices"]) if x is not None]
    return found[0] if len(found) == 1 and len(site["indices"]) <= site["self"].dim() else None
