"""The function through `torch.compile`.

The sizes that were tuned get a static compilation, and all other sizes of the bucket share one
dynamic compilation. Both hold the Python values that were checked as constants, and a call with
other values is the plain one. So which code runs depends on the plan and the call alone.
"""

import contextlib
import importlib.util
import inspect
import os
import shutil
import sys
from collections.abc import Hashable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from autolayout.dispatcher import BoundedTable
from autolayout.functions.effects.facts import Study, study_of
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.runtime.guard import Objection
from autolayout.functions.target import Described, Target
from autolayout.interrupts import import_whole
from autolayout.lazy import lazy
from autolayout.spec.identity import digest
from autolayout.spec.modules import own_forward
from autolayout.torch_private import (
    compiler_is_locked,
    compiling_floats_as_constants,
    compiling_for_any_size,
    keeping_backward_repeatable,
    keeping_distribution_checks,
    module_parts,
)

if TYPE_CHECKING:
    from autolayout.functions.effects.probe import Findings

_OPTIONS: dict[str, Any] = {
    # Without these, seeded random numbers and half-precision rounding differ from the plain call's.
    "fallback_random": True,
    "emulate_precision_casts": True,
    # A forked child inherits Inductor's pool without its threads, and would wait on it for ever.
    "compile_threads": 1,
}
_MAX_UNASKED_COMPILES = 8  # Per function and process.
_WORTH_SECONDS = {"normal": 3e-4, "full": 5e-5}
# Compiled code calls the same library kernels for these, so there is nothing to fuse.
_LIBRARY_CALLS = frozenset(
    {"mm", "bmm", "addmm", "matmul", "linear", "convolution", "conv2d", "_unsafe_view"}
)
_VALUES_FOLLOW = " with values "  # In a recipe's `static_for`, after the layouts.

_lost_in_fork: str | None = None


def _after_fork() -> None:
    global _lost_in_fork
    if compiler_is_locked():
        _lost_in_fork = "this process was forked while another thread was compiling"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def missing_compiler(device: torch.device) -> str | None:
    """Why nothing can be compiled for a device here, if that is plain without trying."""
    if device.type != "cpu":
        lacks_triton = device.type == "cuda" and importlib.util.find_spec("triton") is None
        return "Triton is not installed" if lacks_triton else None
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    return None if shutil.which(compiler) else f"there is no C++ compiler ({compiler})"


def unavailable(target: Target, device: torch.device) -> str | None:
    return target.compile_failure or _lost_in_fork or missing_compiler(device)


def works(target: Target, device: torch.device) -> bool:
    """Whether compiling is worth another try, where it once was not possible."""
    if unavailable(target, device):
        return False
    from autolayout.kernels import toolchain

    return device.type != "cpu" or toolchain.works()


def unwanted(
    target: Target, described: Described, findings: "Findings", effort: str, needs_grad: bool
) -> str | None:
    """Why the function is compiled only if `strategies` says so, if it is."""
    if effort == "quick":
        return 'the effort is "quick"'
    if needs_grad:
        return "gradients are needed, and compiled code has no double backward"
    if reason := may_drop_errors(findings):
        return reason
    source = _source(described)
    if (
        sum(entry.source == source for entry in list(target.compiled.values()))
        >= _MAX_UNASKED_COMPILES
    ):
        return f"the function was compiled {_MAX_UNASKED_COMPILES} times already"
    return None


def may_drop_errors(findings: "Findings") -> str | None:
    if findings.unsafe is None:
        return None
    return (
        f"it calls {findings.unsafe}, which may raise for a bad index or value "
        "where compiled code would not"
    )


def cannot_win(findings: "Findings", effort: str, best_seconds: float) -> str | None:
    if findings.operators <= _LIBRARY_CALLS:
        return "there is nothing to fuse"
    if best_seconds < _WORTH_SECONDS[effort]:
        return "the call is too short to gain from compiling"
    return None


def exact_layouts(described: Described) -> str:
    """What a static compilation of this call is good for."""
    return digest([(tuple(t.shape), t.stride()) for t in described.arguments.tensors.values()])


def checked_on(target: Target, call: Invocation, described: Described) -> str:
    """The `static_for` of a compilation that is checked on this call."""
    values = study_of(target, call, described).values.digest(target.in_order(call))
    return exact_layouts(described) + _VALUES_FOLLOW + values


def names_values(static_for: str | None) -> bool:
    """Whether a plan says which Python values it was checked on. Those of 0.1.0 do not."""
    return _VALUES_FOLLOW in (static_for or "")


def variant(target: Target, described: Described, static_for: str | None) -> "Compiled":
    """The compiled function for a call. It compiles when it is first run."""
    layouts, _, checked = (static_for or "").partition(_VALUES_FOLLOW)
    static = layouts == exact_layouts(described)
    # Dynamo does not notice a hook or a `forward` that is added or exchanged later.
    modules = [module for root in described.arguments.modules for module in root.modules()]
    extras = [
        part
        for m in modules
        for part in (module_parts(m)[3], own_forward(m))
        if part not in (None, ())
    ]
    key: Hashable = described.spec, static and layouts, checked, tuple(extras)
    found = target.compiled.get(key)
    if found is None:
        found = Compiled(target.function, _source(described), dynamic=not static)
        target.compiled.remember(key, found)
    return found


def objection(
    target: Target, study: Study, function: "Compiled", static_for: str | None
) -> Objection:
    """Objects to a call with other Python values than those that the code was checked on."""
    checked = (static_for or "").partition(_VALUES_FOLLOW)[2]

    def objects(call: Invocation) -> str | None:
        if _lost_in_fork:
            return _lost_in_fork
        if any(tensor.is_conj() or tensor.is_neg() for tensor in call.tensors):
            return "an argument has its conjugate or negative bit set"
        values = study.values.digest(target.in_order(call))
        # Where the plan names no values, the first that this process meets take their place.
        function.values = function.values or checked or values
        if values != function.values:
            return "a number or another Python value differs from those that it was compiled for"
        return None

    return objects


def for_any_values(
    target: Target, study: Study, described: Described, static_for: str | None
) -> Function:
    """Compiles again for other Python values, for a call whose plain form does not fit."""
    first = variant(target, described, static_for)
    variants: BoundedTable[Compiled] = BoundedTable(_MAX_UNASKED_COMPILES)

    def run(*args: Any, **kwargs: Any) -> Any:
        values = study.values.digest(target.in_order(Invocation(args, kwargs)))
        first.values = first.values or values
        found = first if values == first.values else variants.get(values)
        if found is None:
            found = Compiled(target.function, first.source, first.dynamic)
            variants.remember(values, found)
        return found(*args, **kwargs)

    return run


def _source(described: Described) -> str:
    """Tells apart the modules that share a `forward`, as all `nn.Sequential`s do."""
    return dict(described.spec.fields)["source"]


class Compiled:
    def __init__(self, function: Function, source: str, dynamic: bool) -> None:
        self.source = source
        self._function = function
        self.dynamic = dynamic
        self.values: str | None = None  # The digest of the Python values that it runs for.
        self._warm: Function | None = None

    @lazy
    def _compiled(self) -> Function:
        function = self._function

        def entry(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Dynamo counts recompilations per code object, and gives up on it after a few.
        own = FunctionType(entry.__code__.replace(), globals(), "entry", None, entry.__closure__)
        extras: dict[str, Any] = {}
        if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            extras["isolate_recompiles"] = True
        import_whole("torch._inductor.compile_fx")
        with keeping_distribution_checks():
            return torch.compile(own, dynamic=self.dynamic, options=dict(_OPTIONS), **extras)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._warm is not None:
            # Dynamo may compile again, as for another grad mode.
            with compiling_floats_as_constants():
                return self._warm(*args, **kwargs)
        compiled = self._compiled
        sizes = compiling_for_any_size() if self.dynamic else contextlib.nullcontext()
        with sizes, keeping_backward_repeatable(), compiling_floats_as_constants():
            result = compiled(*args, **kwargs)
        self._warm = compiled
        return result
