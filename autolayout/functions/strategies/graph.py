"""The function as Dynamo captures it, with each of its graphs run by `autolayout.graph`."""

from typing import TYPE_CHECKING, Any

import torch

from autolayout.capture.outcome import lost_in_fork, too_long
from autolayout.errors import UnfitPlanError
from autolayout.functions.callee import CallSpec
from autolayout.functions.options import Function
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.guard import Route
from autolayout.functions.strategies import compiled, operators
from autolayout.functions.strategies.strategy import Evidence, Proposal
from autolayout.support.dtypes import LAYER_DTYPES
from autolayout.targets.lookup import on_host
from autolayout.torch_api.features import CAPTURES, GRAPHS
from autolayout.torch_api.modes import any_autocast_enabled
from autolayout.torch_api.modules import module_parts

if TYPE_CHECKING:
    from autolayout.capture.capture import Backend

NAME = "graph"

_WORTH_SECONDS = {"normal": 5e-4, "full": 1e-4}
_WORTH_SECONDS_WITH_GRADIENTS = 0.02
_CONVOLUTIONS = {"convolution", "conv1d", "conv2d", "conv3d", "conv_transpose2d"}
_PRODUCTS = {"mm", "addmm", "linear", "matmul"}
# Of a capture that nobody has asked for. Each takes some milliseconds to trace.
_MAX_OPERATORS = 4000


def may_apply(described: CallSpec, effort: str) -> bool:
    """What can be told without running the function."""
    options = described.callee.options
    is_wanted = options.names(NAME) or (options.allows(NAME) and effort != "quick")
    return is_wanted and on_host(described.device)


def propose(described: CallSpec, evidence: Evidence) -> list[Proposal]:
    if not described.plain_fits():
        return [Proposal(NAME, refusal="it needs no less memory than the plain call")]
    is_named = described.callee.options.names(NAME)
    return [Proposal(NAME, refusal=None if is_named else _unwanted(described, evidence))]


def _unwanted(described: CallSpec, evidence: Evidence) -> str | None:
    """Why the function is captured only if `strategies` says so, if it is."""
    found = evidence.findings
    if evidence.effort == "quick":
        return 'the effort is "quick"'
    if not on_host(described.device) or found.dtypes.isdisjoint(LAYER_DTYPES):
        return "its kernels are for float32 and 16 bits on the CPU"
    if evidence.needs_grad and (any_autocast_enabled() or torch.float32 not in found.dtypes):
        return "with gradients, it is for float32"
    has_weights = described.arguments.modules or described.callee.code_facts.has_parameters
    layers = _CONVOLUTIONS if evidence.needs_grad else _CONVOLUTIONS | _PRODUCTS
    if not (has_weights and found.operators & layers) or len(found.operators) < 2:
        return "it has no layers to fuse"
    if found.operator_calls > _MAX_OPERATORS:
        return too_long(_MAX_OPERATORS)
    worth = (
        _WORTH_SECONDS_WITH_GRADIENTS if evidence.needs_grad else _WORTH_SECONDS[evidence.effort]
    )
    return "the call is too short to gain from a capture" if evidence.best_seconds < worth else None


def obstacle() -> str | None:
    """Why this process can run no graph, if so. It imports Dynamo."""
    return lost_in_fork() or GRAPHS.obstacle() or CAPTURES.obstacle()


def bind(described: CallSpec, recipe: Recipe) -> Route:
    if reason := obstacle():
        raise UnfitPlanError(reason)
    from autolayout.capture.capture import Capture, Terms
    from autolayout.operators.interception import covered

    modules = [module for root in described.arguments.modules for module in root.modules()]
    has_hooks = any(module_parts(module)[3] for module in modules)
    callee, key = described.callee, (NAME, compiled.source_of(described), has_hooks)
    known = callee.captures
    capture = known.get(key) or known.remember(key, Capture(callee.function, _backend(has_hooks)))
    is_asked_for = callee.options.names(NAME)
    terms = Terms(described.spec, None if is_asked_for else _MAX_OPERATORS)
    run = covered(capture.bound(terms), operators.cover_for(described, is_asked_for))
    return Route(run, any_order=True)


def _backend(has_hooks: bool) -> "Backend":
    """A call's signature tells whether its modules have hooks, which spares half of the guards."""
    from autolayout.capture.capture import ARGUMENTS
    from autolayout.graph.backend import Captured

    def backend(module: Any, examples: list[Any]) -> Function:
        return Captured(module, examples, is_dispatched=True)

    return backend
