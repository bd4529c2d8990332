"""Row-major copies."""

from collections.abc import Iterator

from torch import Tensor

from autolayout.functions.strategies.copying import all_then_each
from autolayout.support.strides import Order


def orders(tensors: dict[str, Tensor]) -> Iterator[dict[str, Order]]:
    return all_then_each(tensors, {name: tuple(range(t.dim())) for name, t in tensors.items()})
