"""Sorts and selections. On a GPU, the order of equal elements may depend on the layout."""

from autolayout.operators.rules.moved_axis import moved_axis
from autolayout.operators.site import Operator, larger_than

_STRATEGIES = (moved_axis(has_indices=True, on_any_device=False),)

OPERATORS = [
    Operator(name, larger_than(1 << 15), _STRATEGIES, sizes=("k",))
    for name in ("sort.stable", "topk", "kthvalue", "median.dim", "mode")
]
