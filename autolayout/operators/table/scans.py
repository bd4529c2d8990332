"""Running sums, products and extremes."""

from autolayout.layers.across import RUNNING_EXTREME, RUNNING_SUM, Task
from autolayout.operators.rules.across import across
from autolayout.operators.rules.moved_axis import moved_axis
from autolayout.operators.site import Operator, larger_than


def _row(name: str, task: Task | None = None) -> Operator:
    has_indices = task is not None and task.kind == RUNNING_EXTREME
    return Operator(
        name,
        larger_than(1 << 15),
        (*([across(task)] if task else []), moved_axis(has_indices=has_indices)),
        terms=lambda site: site["self"].size(site["dim"]),
    )


OPERATORS = [
    _row("cummax", Task(RUNNING_EXTREME)),
    _row("cummin", Task(RUNNING_EXTREME, largest=False)),
    _row("cumsum", Task(RUNNING_SUM)),
    _row("cumprod"),
    _row("logcumsumexp"),
]
