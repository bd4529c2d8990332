"""Copies of images and volumes with the channels innermost."""

from collections.abc import Iterator

from torch import Tensor

from autolayout.functions.strategies.copying import all_then_each
from autolayout.support.strides import Order

_ORDERS = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def orders(tensors: dict[str, Tensor]) -> Iterator[dict[str, Order]]:
    wanted = {name: _ORDERS[t.dim()] for name, t in tensors.items() if t.dim() in _ORDERS}
    return all_then_each(tensors, wanted)
