"""Arg-reductions."""

from autolayout.layers.across import EXTREME, Task
from autolayout.operators.rules.across import across
from autolayout.operators.rules.moved_axis import moved_axis
from autolayout.operators.site import Operator, larger_than

OPERATORS = [
    Operator(
        name,
        larger_than(1 << 15),
        (
            across(Task(EXTREME, largest="max" in name, has_values="arg" not in name)),
            moved_axis(has_indices=True),
        ),
    )
    for name in ("argmax", "argmin", "max.dim", "min.dim")
]
