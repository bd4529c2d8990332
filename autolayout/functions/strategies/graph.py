"""The function as Dynamo captures it, with each of its graphs run by `autolayout.graph`."""

import torch
from torch import nn

from autolayout.capture.outcome import too_long
from autolayout.errors import UnfitPlanError
from autolayout.functions.callee import CallSpec
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.captures import Captures, GraphRun, capturing_obstacle
from autolayout.functions.runtime.guard import Route
from autolayout.functions.strategies import compiled, operators
from autolayout.functions.strategies.strategy import Evidence, Proposal
from autolayout.layers.recurrence import GATES
from autolayout.support.dtypes import LAYER_DTYPES
from autolayout.targets.lookup import on_host
from autolayout.torch_api.features import GRAPHS
from autolayout.torch_api.modes import any_autocast_enabled

NAME = "graph"

_WORTH_SECONDS_WITH_GRADIENTS = 0.02
_CONVOLUTIONS = {"convolution", "conv1d", "conv2d", "conv3d", "conv_transpose2d"}
_PRODUCTS = {"mm", "addmm", "linear", "matmul", "mkldnn_rnn_layer", *GATES}
_PRODUCTS |= {f"{kind}_cell" for kind in GATES}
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
    modules = (x for root in described.arguments.modules for x in root.modules())
    is_recurrent = not evidence.needs_grad and any(isinstance(x, nn.RNNBase) for x in modules)
    if not (has_weights and found.operators & layers) or len(found.operators) + is_recurrent < 2:
        return "it has no layers to fuse"
    # The plain call of a recurrent layer has a dozen operators for each time step.
    if found.operator_calls > _MAX_OPERATORS and not is_recurrent:
        return too_long(_MAX_OPERATORS)
    is_short = evidence.needs_grad and evidence.best_seconds < _WORTH_SECONDS_WITH_GRADIENTS
    return "the call is too short to gain from a capture" if is_short else None


def obstacle(described: CallSpec) -> str | None:
    """Why this process can run no graph for a call. Without a saved one, it imports Dynamo."""
    if reason := GRAPHS.obstacle():
        return reason
    return None if _captures(described).has_whole(described.call) else capturing_obstacle()


def bind(described: CallSpec, recipe: Recipe) -> Route:
    if reason := obstacle(described):
        raise UnfitPlanError(reason)
    is_asked_for = described.callee.options.names(NAME)
    cover = operators.cover_for(described, is_asked_for)
    return Route(GraphRun(_captures(described), described.spec, cover), any_order=True)


def _captures(described: CallSpec) -> Captures:
    callee = described.callee
    limit = None if callee.options.names(NAME) else _MAX_OPERATORS
    key, known = (described.spec.target, compiled.source_of(described), limit), callee.captures
    return known.get(key) or known.remember(key, Captures(callee.function, key, limit))
