"""Which arguments to copy, when several could be."""

from collections.abc import Iterator

from torch import Tensor

from autolayout.functions.runtime.copies import Order, is_dense_in

_MAX_SINGLES = 4


def largest_first(tensors: dict[str, Tensor]) -> list[str]:
    return sorted(tensors, key=lambda name: -tensors[name].numel())[:_MAX_SINGLES]


def all_then_each(
    tensors: dict[str, Tensor], orders: dict[str, Order]
) -> Iterator[dict[str, Order]]:
    """All the copies that would move something, and then each of the largest alone."""
    needed = {name: o for name, o in orders.items() if not is_dense_in(tensors[name], o)}
    if needed:
        yield needed
    if len(needed) > 1:
        for name in largest_first({name: tensors[name] for name in needed}):
            yield {name: needed[name]}
