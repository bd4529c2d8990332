"""Softmax and its gradient."""

from autolayout.operators.rules.moved_axis import moved_axis
from autolayout.operators.rules.relayout import relayout
from autolayout.operators.site import Operator, larger_than


def _row(name: str, *tensors: str) -> Operator:
    return Operator(
        name,
        larger_than(1 << 16),
        (moved_axis(tensors), relayout(tensors)),
        noisy=tensors[:1],
        terms=lambda site: site[tensors[0]].size(site["dim"]),
    )


OPERATORS = [
    *(_row(name, "self") for name in ("_softmax", "_log_softmax")),
    *(_row(f"{x}_backward_data", "grad_output", "output") for x in ("_softmax", "_log_softmax")),
]
