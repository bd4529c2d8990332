"""Pooling, which torch vectorises only with the channels last."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.layers.finite import require_finite
from autolayout.operators.rules.relayout import image_orders, relayout
from autolayout.operators.site import Operator, Site, larger_than
from autolayout.support.strides import Order

_IS_LONG = larger_than(1 << 15)


def _check_maxima(given: Sequence[Tensor], result: tuple[Tensor, Tensor]) -> None:
    """In a window with only the least value, or with NaNs, the index depends on the layout."""
    maxima = result[0]
    if maxima.is_floating_point():
        require_finite(maxima)
    elif maxima.amin() == torch.iinfo(maxima.dtype).min:
        raise DeclinedError("a window holds only the least integer")


def _row(name: str, tensors: list[str], has_indices: bool = False) -> Operator:
    def orders(site: Site, rank: int) -> list[Order]:
        """Without a batch, three spatial dimensions would pass for an image with channels."""
        return image_orders(site, rank)[: 1 + (rank == (5 if "3d" in name else 4))]

    return Operator(
        name,
        _IS_LONG,
        (relayout(tensors, orders, has_indices, _check_maxima if has_indices else None),),
        terms=lambda site: math.prod(site.values.get("kernel_size") or site["self"].shape[2:]),
    )


OPERATORS = [
    *(_row(f"max_pool{n}d_with_indices", ["self"], has_indices=True) for n in (2, 3)),
    *(_row(f"adaptive_max_pool{n}d", ["self"], has_indices=True) for n in (2, 3)),
    *(_row(f"avg_pool{n}d", ["self"]) for n in (2, 3)),
    _row("_adaptive_avg_pool3d", ["self"]),
    _row("avg_pool2d_backward", ["self", "grad_output"]),
]
