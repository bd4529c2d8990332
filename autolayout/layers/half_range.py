"""Values that we hold in float32 where the plain call holds them in float16.

They keep their precision, but get the range of float16: what would overflow there is infinite. The
largest are rounded too, since masks rely on that. In float16, -65504 + 3 is -65504.
"""

import torch
from torch import Tensor

_ROUNDED_FROM = 32768  # As in floats.h.


def to_half_range(x: Tensor) -> Tensor:
    """In place, by torch.

    >>> to_half_range(torch.tensor([1 / 3, -65501.0, 70000.0]).double()).tolist()
    [0.3333333432674408, -65504.0, inf]
    """
    if x.numel() and not -_ROUNDED_FROM < x.amin() <= x.amax() < _ROUNDED_FROM:
        torch.where(x.abs() < _ROUNDED_FROM, x, x.half().to(x.dtype), out=x)
    return x
