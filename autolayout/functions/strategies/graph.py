"""The function as Dynamo captures it, with each of its graphs run by `autolayout.graph`."""

import functools
from typing import Any

import torch
from torch import nn

from autolayout.capture.outcome import too_long
from autolayout.errors import UnfitPlanError
from autolayout.functions.callee import CallSpec
from autolayout.functions.effects.findings import Findings
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.captures import Captures, GraphRun, capturing_obstacle
from autolayout.functions.runtime.guard import Route
from autolayout.functions.runtime.steps import Steps, models_in
from autolayout.functions.strategies import compiled, operators
from autolayout.functions.strategies.strategy import Evidence, Proposal
from autolayout.layers.recurrence import GATES
from autolayout.support.dtypes import HALF_DTYPES, LAYER_DTYPES
from autolayout.targets.lookup import fuses_on, on_host
from autolayout.torch_api.features import GRAPHS
from autolayout.torch_api.modes import any_autocast_enabled

NAME = "graph"

_WORTH_SECONDS_WITH_GRADIENTS = 0.02
_WORTH_FUSING_SECONDS = 1e-4
_CONVOLUTIONS = {"convolution", "conv1d", "conv2d", "conv3d", "conv_transpose2d"}
_PRODUCTS = {"mm", "addmm", "linear", "matmul", "mkldnn_rnn_layer", *GATES}
_PRODUCTS |= {f"{kind}_cell" for kind in GATES}
# Of a capture that nobody has asked for. Each takes some milliseconds to trace.
_MAX_OPERATORS = 4000
_MAX_STEP_OPERATORS = 12_000  # A step is called for each token.


def may_apply(described: CallSpec, effort: str) -> bool:
    """What can be told without running the function."""
    options = described.callee.options
    is_wanted = options.names(NAME) or (options.allows(NAME) and effort != "quick")
    return is_wanted and _has_kernels(described)


def _has_kernels(described: CallSpec) -> bool:
    """Only the host has kernels for models."""
    device = described.device
    return on_host(device) or (fuses_on(device) and not _has_model(described))


def may_step(described: CallSpec, effort: str, found: Findings | None) -> bool:
    """For a call that keeps state. Its spec may not tell its model, so each call looks at that."""
    has_work = _has_model(described) and (found is None or has_layers(found, needs_grad=False))
    has_work |= found is not None and _is_worth_fusing(described, found)
    is_free = described.allowed is None and not GRAPHS.obstacle()
    return has_work and is_free and may_apply(described, effort)


def _has_model(described: CallSpec) -> bool:
    models = models_in([*described.call.args, _owner(described)])
    return bool(models) or described.callee.code_facts.has_parameters


def _is_worth_fusing(described: CallSpec, found: Findings) -> bool:
    least = 0 if described.callee.options.names(NAME) else _WORTH_FUSING_SECONDS
    is_usual = found.dtypes.isdisjoint(HALF_DTYPES)
    return is_usual and found.fusable_calls > 1 and found.fusable_seconds > least


def _owner(described: CallSpec) -> object:
    return getattr(described.callee.function, "__self__", None)


def has_layers(found: Findings, needs_grad: bool) -> bool:
    return bool(found.operators & (_CONVOLUTIONS if needs_grad else _CONVOLUTIONS | _PRODUCTS))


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
    is_fused = _has_kernels(described) and not evidence.needs_grad
    if is_fused and _is_worth_fusing(described, found) and found.operator_calls <= _MAX_OPERATORS:
        return None
    if not on_host(described.device) or found.dtypes.isdisjoint(LAYER_DTYPES):
        return "it has little to fuse, and no layers in float32 or 16 bits on the CPU"
    if evidence.needs_grad and (any_autocast_enabled() or torch.float32 not in found.dtypes):
        return "with gradients, it is for float32"
    has_weights = described.arguments.modules or described.callee.code_facts.has_parameters
    has_work = has_weights and has_layers(found, evidence.needs_grad)
    modules = (x for root in described.arguments.modules for x in root.modules())
    is_recurrent = not evidence.needs_grad and any(isinstance(x, nn.RNNBase) for x in modules)
    if not has_work or len(found.operators) + is_recurrent < 2:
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
    if reason := GRAPHS.obstacle() if recipe.is_step else obstacle(described):
        raise UnfitPlanError(reason)
    is_asked_for = described.callee.options.names(NAME)
    cover = operators.cover_for(described, is_asked_for)
    if not recipe.is_step:
        call = functools.partial(_captures(described).call, described.spec)
        return Route(GraphRun(call, cover), any_order=True)
    callee = described.callee
    terms = described.spec, bool(described.opaque), callee.without_whole or callee.function
    run = GraphRun(functools.partial(_captures(described, Steps).step, *terms), cover)
    return Route(run, any_order=True)


def _captures(described: CallSpec, kind: Any = Captures) -> Any:
    """The steps of a function share theirs, whether or not a spec tells their model."""
    callee, is_step = described.callee, kind is Steps
    source = callee.code_facts.source if is_step else compiled.source_of(described)
    limit = (
        None if callee.options.names(NAME) else _MAX_STEP_OPERATORS if is_step else _MAX_OPERATORS
    )
    key, known = (described.spec.target, source, limit, is_step), callee.captures
    return known.get(key) or known.remember(
        key, kind(callee.function, key, limit, _has_model(described))
    )
