"""The function that `dispatch` returns, and what runs on its every call."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from types import FrameType, FunctionType
from typing import Any, Protocol

import torch
from torch.compiler import is_compiling

from autolayout.engine.dispatcher import Resolution, replace_plan, resolve
from autolayout.engine.plan import NATIVE, Cause, Decision, Source
from autolayout.engine.report import Report
from autolayout.engine.signatures import SignatureTable
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.spec.arguments import extras_of
from autolayout.engine.spec.containers import map_tensors
from autolayout.engine.spec.context import context_signature
from autolayout.engine.spec.modules import serial_number
from autolayout.engine.spec.signature import Signature
from autolayout.engine.spec.tensors import known_layout_in_spec
from autolayout.engine.statistics import ledger
from autolayout.functions.call import FunctionCall
from autolayout.functions.callee import EXACT_CALLS, MAX_LOOSE_CALLS, Callee, CallSpec
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function, Options
from autolayout.functions.runtime import required_copies
from autolayout.functions.runtime.captures import GraphRun
from autolayout.functions.runtime.guard import after_drop
from autolayout.functions.runtime.outputs import make_contiguous
from autolayout.functions.runtime.shortcuts import MISSED, Shortcuts
from autolayout.hardware.devices import META
from autolayout.settings import Settings, current
from autolayout.support.tables import BoundedTable
from autolayout.torch_api.dynamo import is_compiler_failure, is_dynamo_mark
from autolayout.torch_api.features import FUNCTIONS
from autolayout.torch_api.modes import (
    in_backward,
    interception,
    operators_are_watched,
    saved_tensor_hooks_active,
)
from autolayout.torch_api.profiling import named_range, profiler_enabled
from autolayout.torch_api.tensors import next_node_number, tensor_guard

_MAX_KEYS = 2048
_MAX_GUARDS = 32

Args = tuple[Any, ...]
Keywords = dict[str, Any]


def _never(args: Args, kwargs: Keywords) -> bool:
    return False


class _Bindings(SignatureTable[list[tuple[Callable[..., bool], Function]]]):
    """By a signature's key: each guard of its tensors, with what is bound to that."""

    # Whether a call has the last signature that was bound to the plain call.
    is_plain_again: Callable[[Args, Keywords], object] = staticmethod(_never)

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.shortcuts = Shortcuts()
        self.streak = 0  # Of calls that a whole signature has shown to be plain ones.
        # By `_buckets`: how many more calls may be plain ones without a look at their signature.
        self.plain_buckets: BoundedTable[int] = BoundedTable(_MAX_KEYS)
        self.through_views: BoundedTable[Function] = BoundedTable(_MAX_GUARDS)

    def clear(self) -> None:
        super().clear()
        self.shortcuts, self.streak = Shortcuts(), 0
        self.through_views.clear()
        self.plain_buckets.clear()
        vars(self).pop("is_plain_again", None)


class Parts(Protocol):
    """See `functions.parts`."""

    def has_any(self, module: Any) -> bool: ...

    def view_of(self, module: Any) -> Any: ...

    def names_in(self, module: Any) -> list[str]: ...


class Dispatched:
    """Makes the signature of each call, and runs what is bound to it."""

    parts: Parts | None = None  # If it is a module's `forward`.
    is_part = False  # It was reached through a view, so it needs no plan and is not counted.

    def __init__(self, function: Function, options: Options, name: str | None) -> None:
        self.callee = Callee(function, options, name)
        self._plain = function
        self.bindings = _Bindings(_MAX_KEYS)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a wrapper with its closure. What this process has bound stays here."""
        return Dispatched, (self._plain, self.callee.options, self.callee.name)

    def call(self, args: Args, kwargs: Keywords) -> Any:
        shortcuts = self.bindings.shortcuts
        if shortcuts.open and (result := shortcuts.call(args, kwargs)) is not MISSED:
            return result
        if interception():
            return self._without_plan(args, kwargs)
        if (known := self.bindings.through_views) and (run := known.get(_outline(args, kwargs))):
            return run(*args, **kwargs)
        if (loose := self.bindings.plain_buckets) and (
            left := loose.get(at := _buckets(args, kwargs))
        ):
            loose[at] = left - 1
            return self._plain(*args, **kwargs)
        walked = self.callee.last_walk(args, kwargs)
        run = None if walked is None else self._find(walked)
        if run is None:
            if FUNCTIONS.obstacle():
                return self._plain(*args, **kwargs)
            run = self._find(signature := self.callee.signature(args, kwargs))
        # The plain call suits a recomputation too, so only other plans need to ask.
        if run is not self._plain and _recomputation():
            return self._without_plan(args, kwargs)
        if run is self._plain:
            self._note_plain(args, kwargs)
        if run is not None and not profiler_enabled():
            return run(*args, **kwargs)
        call = Invocation(args, kwargs)
        if run is None:
            run = self._resolve(signature, self.callee.describe(call))[1]
            if run is self._plain:
                self._note_plain(args, kwargs)
        return self._run(run, call)

    def _note_plain(self, args: Args, kwargs: Keywords) -> None:
        """As `Callee.quick_test`, but for all sizes of a bucket, and only for a module."""
        left = min(self.bindings.streak - EXACT_CALLS, MAX_LOOSE_CALLS)
        if (
            left > 0
            and self.parts
            and current().memory_limit is None
            and (at := _buckets(args, kwargs))
        ):
            self.bindings.plain_buckets.remember(at, left)

    def call_for_contiguous(self, args: Args, kwargs: Keywords) -> Any:
        first_node = None if interception() or FUNCTIONS.obstacle() else next_node_number()
        return make_contiguous(self.call(args, kwargs), first_node)

    def explain(self, args: Args, kwargs: Keywords) -> tuple[Report, Any]:
        """Make a call. Returns its report and its result."""
        from autolayout.functions.explain import report_of
        from autolayout.graph.log import GraphLog
        from autolayout.operators.log import OperatorLog

        described, log = self.callee.describe(Invocation(args, kwargs)), OperatorLog()
        graphs = GraphLog()
        if reason := interception() or _recomputation():
            report = Report.of(described.spec, Source.UNTUNED, Decision(NATIVE, reason))
            return report, self._without_plan(args, kwargs)

        def call() -> tuple[Resolution[Function], Any]:
            found, _ = self._resolve(self.callee.signature(args, kwargs), described)
            is_meta = described.device == META
            return found, None if is_meta else self._run(found.bound, described.call)

        found, result = log.record(lambda: graphs.record(call))
        report = report_of(described, found, log, graphs)
        if self.parts and found.decision.cause is Cause.LEFT_ALONE and args:
            report.details.update(
                {"dispatched parts": x} if (x := self.parts.names_in(args[0])) else {}
            )
        return report, result

    def _find(self, signature: Signature) -> Function | None:
        key, tensors = signature
        for guard, run in self.bindings.get(key, ()):
            if guard(*tensors):
                if run is self._plain:
                    self.bindings.streak += 1
                    test = self.callee.quick_test(key, guard, self.bindings.streak)
                    self.bindings.is_plain_again = test or _never
                return run
        return None

    def _without_plan(self, args: Args, kwargs: Keywords) -> Any:
        if current().mode == "off" or (interception() and not operators_are_watched()):
            return self._plain(*args, **kwargs)
        return required_copies.Unplanned(self.callee)(*args, **kwargs)

    def _resolve(
        self, signature: Signature, described: CallSpec
    ) -> tuple[Resolution[Function], Function]:
        """Find and bind the plan. Also returns what makes this call."""
        key, guard = signature[0], tensor_guard(signature[1])  # The call may change its tensors.
        spec, settings = described.spec, current()
        if self.is_part and settings.mode == "strict":
            settings = replace(settings, mode="frozen")
        if described.device == META:
            decision = Decision(NATIVE, "meta tensors cannot be timed")
            return Resolution(self._plain, spec, Source.UNTUNED, decision), self._plain
        call = FunctionCall(described, settings, functools.partial(self._drop, spec, settings))
        call.is_inner = self.is_part
        # Required copies are made for any tensor, so that plan must still be found.
        plain = None if self.callee.options.contiguous_only else _for_extras(call, described)
        found = plain or resolve(call, settings)
        found = self._through_view(found, described) or found
        is_settled = found.bound is self._plain and found.source is Source.CACHE and not found.uses
        self.bindings.streak = (self.bindings.streak + 1) * is_settled
        # A signature has only the bucket of a large int, which may be a size to allocate.
        is_exact = described.allowed is None or not described.arguments.has_large_ints
        vars(self.bindings).pop("is_plain_again", None)

        def in_front(run: Function) -> list[tuple[Callable[..., bool], Function]]:
            return [(guard, run), *self.bindings.get(key, ())][:_MAX_GUARDS]

        uses = found.uses if is_exact else 1
        # A shortcut would pass over the user's key, a limit's checks and the mode "lazy"'s clock.
        is_bare = not (self.callee.options.key or described.allowed or found.count)
        if type(found.bound) is GraphRun and is_bare:
            # Once the shortcut has served its uses, a provisional plan must be looked at again.
            unbind = functools.partial(self.bindings.pop, key if uses else None, None)
            found.bound.share(self.bindings.shortcuts, (uses or math.inf) - 1, unbind)
        return found, self.bindings.bind(key, found.bound, uses, found.count, in_front)[0][1]

    def _through_view(
        self, found: Resolution[Function], described: CallSpec
    ) -> Resolution[Function] | None:
        """A module that is left alone has its large submodules dispatched instead."""
        parts, (args, kwargs) = self.parts, (described.call.args, described.call.kwargs)
        is_served = found.decision.cause is Cause.LEFT_ALONE and not torch.is_grad_enabled()
        is_served &= type(found.bound) is not GraphRun  # A step does so if it has no capture.
        if not (
            parts and is_served and described.allowed is None and args and parts.has_any(args[0])
        ):
            return None

        def run(module: Any, /, *rest: Any, **keywords: Any) -> Any:
            return found.bound(parts.view_of(module), *rest, **keywords)

        if found.uses is None:  # That is right for any sizes, so it needs no signature.
            self.bindings.through_views.remember(_outline(args, kwargs), run)
        return replace(found, bound=run)

    def _run(self, run: Function, call: Invocation) -> Any:
        if call.made:
            return call.made.pop()
        with named_range(f"call {self.callee.name}"):
            return call.apply(run)

    def _drop(
        self, spec: ArgumentSpec, settings: Settings, reason: str, error: Exception | None
    ) -> None:
        if error is not None and self.callee.compiled and is_compiler_failure(error):
            self.callee.compile_failure = reason  # The plan may be sound on other machines.
        else:
            replace_plan(spec, settings, after_drop(reason))
        self.bindings.clear()


def _outline(args: Args, kwargs: Keywords) -> Hashable:
    """For the `forward` of a module."""
    kinds = *map(type, args), *kwargs, *map(type, kwargs.values())
    return args and serial_number(args[0]), kinds, current(), torch.is_grad_enabled()


def _buckets(args: Args, kwargs: Keywords) -> Hashable:
    """For the `forward` of a module. None unless all its arguments are tensors."""
    found: list[Any] = [args and serial_number(args[0]), current(), context_signature(), *kwargs]
    for x in (*args[1:], *kwargs.values()):
        if type(x) is not torch.Tensor or x.is_nested or x.layout is not torch.strided:
            return None
        found += x.dtype, x.is_cpu, x.requires_grad, known_layout_in_spec(x.shape, x.stride())
    return tuple(found)


def is_inside_dispatch(frame: FrameType | None) -> bool:
    """Whether a dispatched call has led to this frame."""
    while frame is not None and frame.f_globals is not globals():
        frame = frame.f_back
    return frame is not None


def _recomputation() -> str | None:
    """Checkpointing needs forward and its recomputation to save the same tensors."""
    if saved_tensor_hooks_active():
        return "saved-tensor hooks are set, as under checkpointing"
    return "it is called inside backward" if in_backward() else None


def _for_extras(call: FunctionCall, described: CallSpec) -> Resolution[Function] | None:
    """No plan was checked on what an argument may carry beside its values."""
    for name, tensor in described.arguments.tensors.items():
        if extras := extras_of(tensor):
            decision = Decision(call.default(), f"{name} has {extras}", cause=Cause.LEFT_ALONE)
            ledger.note(described.spec, decision)
            return Resolution(call.bind(decision.choice), described.spec, Source.UNTUNED, decision)
    return None


class _Handle:
    """Marks a wrapper. Other decorators copy attributes, so it also says which wrapper."""

    def __init__(self, code: object = None, dispatched: Dispatched | None = None) -> None:
        self.code = code
        self.dispatched = dispatched

    def __call__(self) -> Function | None:
        """The function that TorchScript compiles in the wrapper's place."""
        return None if self.dispatched is None else self.dispatched.callee.function

    def __reduce__(self) -> tuple[Any, ...]:
        """A `partial` that took over a wrapper's attributes must still pickle."""
        return _Handle, ()


def wrap(function: Function, options: Options, name: str | None = None) -> Function:
    dispatched = Dispatched(function, options, name)
    contiguous = options.layout == "contiguous"
    call = dispatched.call_for_contiguous if contiguous else dispatched.call

    def template(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            result = function(*args, **kwargs)
            return map_tensors(result, lambda t: t.contiguous()) if contiguous else result
        if not contiguous and dispatched.bindings.is_plain_again(args, kwargs):
            return function(*args, **kwargs)
        return call(args, kwargs)

    # Dynamo limits recompilations per code object, so wrappers must not share one.
    code = template.__code__.replace(co_name="dispatched")
    wrapper = FunctionType(code, globals(), "dispatched", None, template.__closure__)
    is_routine = hasattr(function, "__name__")
    functools.update_wrapper(wrapper, function, updated=())
    if not is_routine:
        wrapper.__name__ = wrapper.__qualname__ = dispatched.callee.name
    attributes = getattr(function, "__dict__", {}) if isinstance(function, FunctionType) else {}
    # Dynamo's marks on a compiled function would let it skip this wrapper.
    vars(wrapper).update({k: v for k, v in attributes.items() if not is_dynamo_mark(k)})
    handle = _Handle(code, dispatched)
    vars(wrapper).update(__wrapped__=function, __prepare_scriptable__=handle, _autolayout=handle)
    return wrapper


def dispatched_behind(function: Any) -> Dispatched | None:
    """The state of a function that `wrap` returned, or None for anything else."""
    if not isinstance(function, FunctionType):
        return None
    handle = vars(function).get("_autolayout")
    return handle.dispatched if handle and handle.code is function.__code__ else None
