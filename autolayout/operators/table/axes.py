"""Operators along one axis: extremes, scans, sorts and softmax."""

from autolayout.layers.across import EXTREME, RUNNING_EXTREME, RUNNING_SUM, Task
from autolayout.operators.rules.across import across
from autolayout.operators.rules.moved_axis import moved_axis
from autolayout.operators.rules.relayout import relayout
from autolayout.operators.site import Operator, Strategy, larger_than

_IS_LONG = larger_than(1 << 15)
_WITH_INDICES = moved_axis(has_indices=True)
# On a GPU, the order of equal elements may depend on the layout.
_FOR_SORTS = moved_axis(has_indices=True, on_any_device=False)


def _scan(name: str, *strategies: Strategy) -> Operator:
    return Operator(name, _IS_LONG, strategies, terms=lambda site: site["self"].size(site["dim"]))


def _softmax(name: str, *tensors: str) -> Operator:
    return Operator(
        name,
        larger_than(1 << 16),
        (moved_axis(tensors), relayout(tensors)),
        noisy=tensors[:1],
        terms=lambda site: site[tensors[0]].size(site["dim"]),
    )


OPERATORS = [
    Operator("argmax", _IS_LONG, (across(Task(EXTREME, has_values=False)), _WITH_INDICES)),
    Operator(
        "argmin", _IS_LONG, (across(Task(EXTREME, largest=False, has_values=False)), _WITH_INDICES)
    ),
    Operator("max.dim", _IS_LONG, (across(Task(EXTREME)),)),
    Operator("min.dim", _IS_LONG, (across(Task(EXTREME, largest=False)),)),
    _scan("cummax", across(Task(RUNNING_EXTREME)), _WITH_INDICES),
    _scan("cummin", across(Task(RUNNING_EXTREME, largest=False)), _WITH_INDICES),
    _scan("cumsum", across(Task(RUNNING_SUM))),
    _scan("cumprod", moved_axis()),
    _scan("logcumsumexp", moved_axis()),
    *(
        Operator(name, _IS_LONG, (_FOR_SORTS,), sizes=("k",))
        for name in ("sort.stable", "topk", "kthvalue", "median.dim", "mode")
    ),
    *(_softmax(name, "self") for name in ("_softmax", "_log_softmax")),
    *(
        _softmax(f"{x}_backward_data", "grad_output", "output")
        for x in ("_softmax", "_log_softmax")
    ),
]
