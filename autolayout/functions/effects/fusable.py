"""An estimate of the time that fusing would save, from the operators that a function calls."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autolayout.functions.effects.safe_operators import is_pointwise
from autolayout.layers.fused.values import TINY
from autolayout.support.dtypes import FUSED_DTYPES

_OTHERS = frozenset(
    {"sum", "mean", "amax", "amin", "roll", "flip", "cat", "stack", "copy", "linalg_vector_norm"}
)
_PRODUCTS = frozenset({"mm", "bmm", "matmul"})
_ON_HOST, _ON_GPU = (3e-6, 3e10), (6e-6, 1e12)  # Seconds for a call, and bytes per second.


def fusable_seconds(name: str, inputs: Sequence[Tensor], result: Any) -> float:
    """About the time of a call of an operator, if it could be part of a nest. Else 0."""
    name = name.removesuffix("_")
    is_tiny = name in _PRODUCTS and inputs[0].dim() > 0 and inputs[0].size(-1) <= TINY
    is_fusable = is_tiny or name in _OTHERS or is_pointwise(name)
    if not is_fusable or result.dtype not in FUSED_DTYPES or result.requires_grad:
        return 0.0
    call, rate = _ON_HOST if result.is_cpu else _ON_GPU
    return call + sum(x.nbytes for x in (*inputs, result)) / rate
