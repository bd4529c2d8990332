"""Normalisation. Only towards contiguous: with the channels last, torch's sums round more."""

from autolayout.operators.rules.relayout import relayout
from autolayout.operators.site import Operator, Site, larger_than

_IS_LONG = larger_than(1 << 16)


def _terms(site: Site) -> int:
    return site["input"].numel()


OPERATORS = [
    Operator(
        "native_batch_norm",
        _IS_LONG,
        (relayout(["input"]),),
        written=("running_mean", "running_var"),
        noisy=("input",),
        terms=_terms,
    ),
    Operator(
        "native_batch_norm_backward",
        _IS_LONG,
        (relayout(["input", "grad_out"]),),
        noisy=("input", "grad_out"),
        terms=_terms,
    ),
    Operator(
        "native_group_norm",
        _IS_LONG,
        (relayout(["input"]),),
        noisy=("input",),
        sizes=("N", "HxW"),
        terms=_terms,
    ),
    Operator("native_layer_norm", _IS_LONG, (relayout(["input"]),), noisy=("input",), terms=_terms),
]
