"""Row-major copies."""

from collections.abc import Iterator

from torch import Tensor

from autolayout.functions.runtime.copies import Order
from autolayout.functions.strategies.subsets import all_then_each


def propose(tensors: dict[str, Tensor]) -> Iterator[dict[str, Order]]:
    return all_then_each(tensors, {name: tuple(range(t.dim())) for name, t in tensors.items()})
