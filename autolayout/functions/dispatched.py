"""What runs on every call of a dispatched function: signature, table, bound callable."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from autolayout import settings
from autolayout.dispatcher import BoundedTable, Resolution, replace_plan, resolve
from autolayout.functions.call import FunctionCall
from autolayout.functions.invocation import Invocation, Made
from autolayout.functions.options import Function, Options
from autolayout.functions.runtime.guard import GuardedRun
from autolayout.functions.runtime.outputs import make_contiguous
from autolayout.functions.runtime.required_copies import Unplanned
from autolayout.functions.target import Described, Target
from autolayout.plan import LEFT_ALONE, NATIVE, Decision
from autolayout.profiling import named_range
from autolayout.report import Report
from autolayout.settings import Settings
from autolayout.spec.argument_spec import ArgumentSpec
from autolayout.spec.arguments import extras_of
from autolayout.statistics import ledger
from autolayout.torch_private import (
    in_backward,
    interception,
    is_compiler_failure,
    next_node_number,
    operators_are_watched,
    profiler_enabled,
    saved_tensor_hooks_active,
)

_MAX_SIGNATURES = 2048
_current = settings.current


@dataclass(frozen=True)
class _Found:
    resolution: Resolution[Function]
    made: Made | None = None
    plans_only: bool = False


@dataclass(frozen=True)
class Explained:
    report: Report
    result: Any


def _recomputation() -> str | None:
    """Checkpointing needs forward and its recomputation to save the same tensors."""
    if saved_tensor_hooks_active():
        return "saved-tensor hooks are set, as under checkpointing"
    return "it is called inside backward" if in_backward() else None


def _for_extras(call: FunctionCall, described: Described) -> Resolution[Function] | None:
    """No plan was checked on what an argument may carry beside its values."""
    for name, tensor in described.arguments.tensors.items():
        if extras := extras_of(tensor):
            decision = Decision(call.default(), f"{LEFT_ALONE}{name} has {extras}")
            ledger.note(described.spec, decision)
            return Resolution(call.bind(decision.choice), described.spec, "untuned", decision)
    return None


class Dispatched:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._signature = target.signature
        self._plain = target.function
        self._table: BoundedTable[Resolution[Function]] = BoundedTable(_MAX_SIGNATURES)
        self._contiguous = target.options.layout == "contiguous"
        self._last_drop: Decision | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a wrapper with its closure. What this process has bound stays here."""
        return _afresh, (self.target.function, self.target.options, self.target.name)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first_node = next_node_number() if self._contiguous else None
        if interception():
            result, first_node = self._without_plan(args, kwargs), None
        else:
            key = _current(), self._signature(args, kwargs)
            known = self._table.get(key)
            # The plain call suits a recomputation too, so only other plans need to ask.
            if (known is None or known.bound is not self._plain) and _recomputation():
                result = self._without_plan(args, kwargs)
            elif known is None or profiler_enabled():
                result = self._run(self._find(key, args, kwargs), args, kwargs)
            else:
                result = known.bound(*args, **kwargs)
        return make_contiguous(result, first_node) if self._contiguous else result

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explained:
        if reason := interception() or _recomputation():
            result = self._without_plan(args, kwargs)
            spec = self.target.describe(Invocation(args, kwargs)).spec
            return Explained(Report.of(spec, "untuned", Decision(NATIVE, reason)), result)
        key = _current(), self._signature(args, kwargs)
        self._table.pop(key, None)  # Its entry would repeat how the first call came by its plan.
        found, earlier = self._find(key, args, kwargs), self._last_drop
        result = None if found.plans_only else self._run(found, args, kwargs)
        resolution = found.resolution
        if self._last_drop is not None and self._last_drop is not earlier:
            resolution = replace(resolution, decision=self._last_drop)
        elif isinstance(resolution.bound, GuardedRun) and (why := resolution.bound.stood_down):
            reason = f"{resolution.decision.choice.strategy} stands down for this call, since {why}"
            resolution = replace(resolution, decision=Decision(NATIVE, reason))
        return Explained(resolution.report(), result)

    def _without_plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _current().mode == "off" or (interception() and not operators_are_watched()):
            return self.target.function(*args, **kwargs)
        return Unplanned(self.target)(*args, **kwargs)

    def _find(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Found:
        if (known := self._table.get(key)) is not None:
            return _Found(known)
        current = key[0]
        invocation = Invocation(args, kwargs)
        described = self.target.describe(invocation)
        if described.device.type == "meta":
            return _Found(self._for_meta(described), plans_only=True)
        drop = functools.partial(self._drop, described.spec, current)
        call = FunctionCall(self.target, invocation, described, current, drop)
        # Required copies are made for any tensor, so that plan must still be found.
        plain = None if self.target.options.contiguous_only else _for_extras(call, described)
        resolution = plain or resolve(call, current)
        # A signature has only the bucket of a large int, which may be a size to allocate.
        unsized = call.allowed is not None and described.arguments.has_large_ints
        if resolution.lasting and not unsized and resolution.uses != 1:
            later = resolution.uses and resolution.uses - 1
            bound = self._table.expiring(key, resolution.bound, later)
            self._table.remember(key, replace(resolution, bound=bound))
        return _Found(resolution, call.made)

    def _for_meta(self, described: Described) -> Resolution[Function]:
        decision = Decision(NATIVE, "meta tensors cannot be timed")
        return Resolution(self.target.function, described.spec, "untuned", decision, lasting=False)

    def _run(self, found: _Found, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if found.made is not None:
            return found.made.result
        with named_range(f"call {self.target.name}"):
            return found.resolution.bound(*args, **kwargs)

    def _drop(
        self, spec: ArgumentSpec, current: Settings, reason: str, error: Exception | None
    ) -> None:
        decision = Decision(NATIVE, f"{LEFT_ALONE}its plan was dropped, since {reason}")
        self._last_drop = decision
        if error is not None and self.target.compiled and is_compiler_failure(error):
            self.target.compile_failure = reason  # The plan may be sound on other machines.
        else:
            replace_plan(spec, current, decision)
        self._table.clear()


def _afresh(function: Function, options: Options, name: str) -> Dispatched:
    return Dispatched(Target(function, options, name))
