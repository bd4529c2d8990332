"""Leaves values that are not finite to the plain call, where torch's own kernels disagree on them.

A convolution multiplies its padding in some layouts and skips it in others, which decides whether
such a weight makes NaNs at the border.
"""

import cmath

from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.support.dtypes import widened


def require_finite(tensor: Tensor | None) -> None:
    """Raises `DeclinedError`. A sum is the fastest test, unless it overflows."""
    if tensor is None or cmath.isfinite(tensor.detach().sum(dtype=widened(tensor.dtype)).item()):
        return
    if not tensor.isfinite().all():
        raise DeclinedError("a value is not finite")
