"""Copies with another dimension innermost, and column-major ones."""

from collections.abc import Iterator

from torch import Tensor

from autolayout.functions.strategies.copying import all_then_each, largest_first
from autolayout.support.strides import Order, is_dense_in


def orders(tensors: dict[str, Tensor]) -> Iterator[dict[str, Order]]:
    wide = {name: t for name, t in tensors.items() if sum(size > 1 for size in t.shape) > 1}
    for name in largest_first(wide):
        tensor = wide[name]
        dims = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1]
        for inner in reversed(dims[:-1]):
            order = (*(dim for dim in range(tensor.dim()) if dim != inner), inner)
            if not is_dense_in(tensor, order):
                yield {name: order}
    yield from all_then_each(wide, {name: tuple(range(t.dim()))[::-1] for name, t in wide.items()})
