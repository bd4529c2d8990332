"""Copies of images and volumes with the channels innermost."""

from collections.abc import Iterator

from torch import Tensor

from autolayout.functions.runtime.copies import Order
from autolayout.functions.strategies.subsets import all_then_each

_ORDERS = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def propose(tensors: dict[str, Tensor]) -> Iterator[dict[str, Order]]:
    orders = {name: _ORDERS[t.dim()] for name, t in tensors.items() if t.dim() in _ORDERS}
    return all_then_each(tensors, orders)
