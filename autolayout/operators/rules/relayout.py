"""Torch's own operator, on copies of its arguments in another order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from autolayout.errors import DeclinedError, UnsuitedError
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.layouts import arranger, copy_kernels, kernels_to_copy, restorer
from autolayout.operators.site import Made, Site, Strategy
from autolayout.program.windows import channels_last
from autolayout.support.interrupts import own
from autolayout.support.strides import Order, is_dense_in, is_inflated
from autolayout.torch_api.tensors import storage_id

Orders = Callable[[Site, int], Iterable[Order]]  # Given the rank of the first argument.
# Given the call's tensors and the result, it raises `DeclinedError` where layouts may disagree.
Check = Callable[[Sequence[Tensor], Any], None]


def contiguous(site: Site, rank: int) -> list[Order]:
    return [tuple(range(rank))]


def image_orders(site: Site, rank: int) -> list[Order]:
    return [tuple(range(rank)), *[channels_last(rank)] * (rank in (4, 5))]


def with_and_without_kernels(site: Site, dtype: Any, **fields: Any) -> Iterator[Recipe]:
    yield Recipe(**fields)
    if kernels_to_copy(site.target, dtype):
        yield Recipe(compiled=True, **fields)


def require_proposed(recipe: Recipe, proposals: Iterable[Recipe]) -> None:
    """A plan holds for a bucket, but its strategy may not suit every call in that."""
    if recipe.as_proposed() not in proposals:
        raise UnsuitedError


def relayout(
    names: Sequence[str],
    orders: Orders = contiguous,
    has_indices: bool = False,
    check_on_host: Check | None = None,
) -> Strategy:
    """Copies those of `names` that have the rank of the first. None of them may be written to."""

    def moved(site: Site, order: Order) -> list[str]:
        return [x for x in names if x in site.tensors and site[x].dim() == len(order)]

    def propose(site: Site) -> Iterator[Recipe]:
        first = site[names[0]]
        for order in orders(site, first.dim()):
            copied = [site[x] for x in moved(site, order) if not is_dense_in(site[x], order)]
            # A copy of an expanded tensor may be far larger than anything that the call makes.
            largest = max(
                x.numel() for x in site.tensors.values() if not is_inflated(x) or x is first
            )
            if copied and all(x.numel() <= largest for x in copied):
                yield from with_and_without_kernels(site, first.dtype, order=order)

    def bind(site: Site, recipe: Recipe) -> Made:
        require_proposed(recipe, propose(site))
        order, compiled, chosen = recipe.order, recipe.compiled, moved(site, recipe.order)
        changes = [(site.position(x), arranger(site, x, order, compiled)) for x in chosen]
        call, restore = site.caller(), restorer(site, recipe.results, compiled)
        in_place = "self" in site.operator.written
        statistics = [site.position(x) for x in site.operator.written if x in site.tensors]

        def run(*given: Tensor) -> Any:
            if in_place and storage_id(given[0]) in map(storage_id, given[1:]):
                raise DeclinedError("it reads what it writes")
            tensors = list(given)
            for at, change in changes:
                tensors[at] = change(tensors[at])
            if in_place:
                return call(*tensors)
            before = [(given[at], given[at].clone()) for at in statistics]
            result = call(*tensors)
            del tensors
            try:
                if check_on_host and site.target.is_host:
                    check_on_host(given, result)
                return restore(result)
            except own(Exception):  # The plain call follows, and updates them again.
                for statistic, old in before:
                    statistic.copy_(old)
                raise

        copies = {x: site[x].nbytes for x in chosen if not is_dense_in(site[x], order)}
        kept = sum(nbytes for name, nbytes in copies.items() if name in site.steady)
        peak = sum(copies.values()) - kept
        return Made(run, peak, kept, copy_kernels(site, compiled, has_indices))

    return Strategy("relayout", propose, bind)
