"""Calls with gradients whose steps are so short that torch's own backward pass is the fastest."""

from collections.abc import Callable

from torch import Tensor

from autolayout.contraction.arguments import Options
from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.planning.paths import path_seconds
from autolayout.contraction.planning.torch_rules import along
from autolayout.contraction.runtime.binding import Binder

# In steps below this, Python would take longer than torch's own backward pass.
SECONDS = 6e-5
TUNED_SECONDS = 3e-4  # The same for several steps, where the operators of that pass are tuned.


def is_free(binder: Binder, options: Options) -> bool:
    """Whether no option, limit or file has a say in how the steps are made."""
    has_options = options.strategies is not None or options.group is not None
    return not (has_options or binder.limited) and binder.problem.is_local()


def by_torchs_autograd(
    binder: Binder, options: Options, tunes_operators: bool
) -> Callable[..., Tensor] | None:
    """The plain call, if its steps are short."""
    problem = binder.problem
    is_exact = all(x.dtype == problem.dtype for x in problem.operands) and binder.plain_order
    if not (is_free(binder, options) and is_exact and problem.target.is_host):
        return None
    path = binder.torch_path
    if not problem.equation.suits_torch:
        path = good_paths(problem, path)[0]
    seconds = TUNED_SECONDS if tunes_operators and len(path) > 1 else SECONDS
    if path_seconds(problem, path) > seconds * len(path):
        return None
    plain = along(problem.equation, [x.shape for x in problem.operands], path).bound()
    return lambda operands: plain(*operands)
