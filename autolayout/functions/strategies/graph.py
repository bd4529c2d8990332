"""The function as Dynamo captures it, with each of its graphs run by `autolayout.graph`."""

import inspect
import itertools
from types import FunctionType
from typing import Any

import torch

from autolayout.errors import StaleCaptureError, UnfitPlanError
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.guard import Route
from autolayout.functions.strategies import compiled, operators
from autolayout.functions.strategies.strategy import Evidence, Proposal
from autolayout.functions.target import CallSpec
from autolayout.graph.methods import Methods
from autolayout.interrupts import finishing, import_whole, own
from autolayout.torch_dynamo import (
    drop_hook_guards,
    guarding_more,
    tracing_errors,
    with_dynamic_sizes,
)
from autolayout.torch_private import (
    any_autocast_enabled,
    global_module_hooks,
    keeping_distribution_checks,
    module_parts,
)

NAME = "graph"

_WORTH_SECONDS = {"normal": 5e-4, "full": 1e-4}
_WORTH_SECONDS_WITH_GRADIENTS = 0.02
_CONVOLUTIONS = {"convolution", "conv1d", "conv2d", "conv3d", "conv_transpose2d"}
_PRODUCTS = {"mm", "addmm", "linear", "matmul"}
_numbers = itertools.count()


def may_apply(described: CallSpec, effort: str) -> bool:
    """What can be told without running the function."""
    options = described.target.options
    is_wanted = options.names(NAME) or (options.allows(NAME) and effort != "quick")
    return is_wanted and described.device.type == "cpu"


def propose(described: CallSpec, evidence: Evidence) -> list[Proposal]:
    if not described.plain_fits():
        return [Proposal(NAME, refusal="it needs no less memory than the plain call")]
    is_named = described.target.options.names(NAME)
    return [Proposal(NAME, refusal=None if is_named else _unwanted(described, evidence))]


def _unwanted(described: CallSpec, evidence: Evidence) -> str | None:
    """Why the function is captured only if `strategies` says so, if it is."""
    found = evidence.findings
    if evidence.effort == "quick":
        return 'the effort is "quick"'
    if (
        described.device.type != "cpu"
        or any_autocast_enabled()
        or torch.float32 not in found.dtypes
    ):
        return "its kernels are for float32 on the CPU"
    has_weights = described.arguments.modules or described.target.code_facts.has_parameters
    layers = _CONVOLUTIONS if evidence.needs_grad else _CONVOLUTIONS | _PRODUCTS
    if not (has_weights and found.operators & layers) or len(found.operators) < 2:
        return "it has no layers to fuse"
    worth = (
        _WORTH_SECONDS_WITH_GRADIENTS if evidence.needs_grad else _WORTH_SECONDS[evidence.effort]
    )
    return "the call is too short to gain from a capture" if evidence.best_seconds < worth else None


def bind(described: CallSpec, recipe: Recipe) -> Route:
    from autolayout.operators.interception import covered

    if reason := compiled.lost_in_fork():
        raise UnfitPlanError(reason)
    modules = [module for root in described.arguments.modules for module in root.modules()]
    has_hooks = any(module_parts(module)[3] for module in modules)
    target, key = described.target, (NAME, compiled.source_of(described), has_hooks)
    capture = target.captures.get(key)
    capture = capture or target.captures.remember(key, Capture(target.function, has_hooks))
    capture.watch(set(map(type, modules)))
    pending = [capture.for_any_size]

    def run(*args: Any, **kwargs: Any) -> Any:
        return (pending.pop() if pending else capture)(*args, **kwargs)

    is_asked_for = target.options.names(NAME)
    return Route(covered(run, operators.cover_for(described, is_asked_for)), any_order=True)


class Capture:
    """Dynamo's guards say when it captures again. Where it fails, the function runs as it is.

    A call's signature tells whether its modules have hooks, which spares over half of the guards.
    """

    def __init__(self, function: Function, has_hooks: bool) -> None:
        self._has_hooks = has_hooks
        self._function = function
        self._compiled: Function | None = None
        self._methods = Methods()

    def watch(self, classes: set[type]) -> None:
        if self._methods.watch(classes):
            self._compiled = None

    def for_any_size(self, /, *args: Any, **kwargs: Any) -> Any:
        """For a call that may be captured. The sides of images are left open once they change."""
        import_whole("torch._dynamo")
        call = Invocation(args, kwargs)
        aliases = {
            id(x): with_dynamic_sizes(x, range(x.dim() if x.dim() < 4 else 1))
            for x in call.tensors
            if type(x) is torch.Tensor and not x.requires_grad
        }
        return call.swapped(aliases).apply(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compiled.lost_in_fork() or global_module_hooks():  # Dynamo does not guard those.
            return self._function(*args, **kwargs)
        if self._methods.have_changed():
            self._compiled = None
        function = self._compiled or self._compile()
        undo = guarding_more()()
        try:
            return finishing(lambda: function(*args, **kwargs), undo)
        except StaleCaptureError:
            self._compiled = None
        except own(tracing_errors()):
            pass
        return self._function(*args, **kwargs)  # If the call is at fault, this says so.

    def _compile(self) -> Function:
        from autolayout.graph.backend import Captured

        function, has_hooks = self._function, self._has_hooks

        def entry(*signed_arguments: Any, **kwargs: Any) -> Any:
            return function(*signed_arguments, **kwargs)

        def backend(module: Any, examples: list[Any]) -> Function:
            if not has_hooks:
                drop_hook_guards("signed_arguments")
            return Captured(module, examples, is_dispatched=True).run

        # Dynamo counts captures by the code object, and remembers sizes by its name.
        name = f"entry{next(_numbers)}"
        code = entry.__code__.replace(co_name=name)
        extras: dict[str, Any] = {}
        if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            extras["isolate_recompiles"] = True
        own_entry = FunctionType(code, globals(), name, None, entry.__closure__)
        with keeping_distribution_checks():
            self._compiled = torch.compile(own_entry, backend=backend, **extras)
        return self._compiled
