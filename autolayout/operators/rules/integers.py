"""Integer products, exactly, from products in float64, for which there is a BLAS.

A sum is exact while it stays within 53 bits. So larger integers are cut into limbs, whose
products are shifted and added up with the same wrapping around as torch's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.relayout import require_proposed
from autolayout.operators.site import Made, Site, Strategy
from autolayout.torch_api.cover import resuming

_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _bits(x: Tensor) -> int:
    """Its values lie within 2**bits of zero."""
    low, high = x.aminmax()
    return max(-int(low), int(high)).bit_length()


def _limbs(x: Tensor, bits: int, most: int) -> list[Tensor]:
    """Signed limbs within 2**most of zero, each worth 2**(most + 1) of the one before.

    >>> [int(limb) for limb in _limbs(torch.tensor(29), bits=5, most=2)]
    [-3, 4]
    """
    found, half = [], 1 << most
    while bits > most:
        x = x.long()
        limb = ((x + half) & (2 * half - 1)) - half
        found.append(limb.double())
        x, bits = (x - limb) >> (most + 1), bits - most - 1
    return [*found, x.double()]


def product(left: Tensor, right: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    room, bits = 53 - (left.shape[-1] - 1).bit_length(), (_bits(left), _bits(right))
    mine = min(bits[0], max(room // 2, room - bits[1]))
    theirs = room - mine
    total = None
    rights = _limbs(right, bits[1], theirs)
    for i, a in enumerate(_limbs(left, bits[0], mine)):
        for j, b in enumerate(rights):
            if (shift := i * (mine + 1) + j * (theirs + 1)) < 8 * left.itemsize:
                part = multiply(a, b).long()
                total = part if total is None else total.add_(part.bitwise_left_shift_(shift))
    assert total is not None
    return total.to(left.dtype)


def _propose(site: Site) -> list[Recipe]:
    dtype = site["self"].dtype
    return (
        [Recipe()]
        if site.target.is_host and dtype in _DTYPES and site["mat2"].dtype == dtype
        else []
    )


def _bind(site: Site, recipe: Recipe) -> Made:
    require_proposed(recipe, _propose(site))
    call, left, right = site.caller(), site["self"], site["mat2"]

    def run(left: Tensor, right: Tensor) -> Any:
        return product(left, right, lambda a, b: resuming(call, a, b))

    result = left.numel() // left.shape[-1] * right.shape[-1]
    return Made(run, 8 * (5 * left.numel() + 5 * right.numel() + 2 * result))


IN_FLOAT64 = Strategy("float64", _propose, _bind, nests=True)
