"""`explain`, for both front ends."""

from typing import Any

from autolayout.engine.report import Report


def explain(target: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Make a call, as the current mode would, and return its report instead of its result.

    `target` is an equation or a dispatched callable, and the other arguments are the call's.
    Given meta tensors, it only plans.

    >>> import autolayout, torch
    >>> report = autolayout.explain("ij,jk->ik", torch.rand(8, 8), torch.rand(8, 8))
    >>> sorted(report.rows()[0])[:3]
    ['candidate', 'copied_bytes', 'peak_bytes']
    """
    # Each front end loads only when it is used.
    if callable(target):
        from autolayout.functions.api import explain_call

        return explain_call(target, args, kwargs)
    from autolayout.contraction.explain import explain_einsum

    return explain_einsum(target, *args, **kwargs)
