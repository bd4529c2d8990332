"""A function under Dynamo. Each call runs the function's effects once, whatever goes wrong."""

import itertools
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Literal

from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from autolayout.capture.allowance import Allowance, Allowances
from autolayout.capture.flattening import Flattened, UnflattenedError
from autolayout.capture.openings import Openings
from autolayout.capture.outcome import Outcome, lost_in_fork, obstacle, tell
from autolayout.capture.saved_state import UnsavedError
from autolayout.capture.state import State
from autolayout.capture.trace import Trace
from autolayout.capture.wholes import Frame, Whole, Wholes, leaving_blocks
from autolayout.engine.spec.containers import tensors_in
from autolayout.errors import UnfitPlanError, summary
from autolayout.settings import current
from autolayout.support.interrupts import finishing, own
from autolayout.support.tables import BoundedTable
from autolayout.torch_api.dynamo import (
    break_of,
    is_autocast_switch,
    is_compiler_failure,
    is_grad_switch,
)
from autolayout.torch_api.tracing.frames import (
    Convert,
    code_of,
    compiled_by,
    fixed_sizes,
    has_code,
    is_never_traced,
    plain_this_time,
    traced,
    tracing_lock,
)
from autolayout.torch_api.tracing.guard_tree import Tree
from autolayout.torch_api.tracing.guards import add_guard

Function = Callable[..., Any]
Backend = Callable[[fx.GraphModule, list[Any]], Function]

_PARAMETERS = "function", "args", "kwargs"  # The variables of the first frame.
_MAX_VARIANTS = 256  # A call may have to try the guards of each. With more, all are dropped.
_MAX_SCOPES = 1024

_numbers = itertools.count()
_models = WeakIdKeyDictionary()  # A number for each, which unlike its `id` is not used again.
_thread = threading.local()


@dataclass(frozen=True)
class Terms:
    """What holds for the calls of one binding."""

    spec: Hashable
    limit: int | None  # Of the operators that a call may capture.
    # What a failure of the backend does. "never": the code runs as it is. "safely": it is raised
    # when nothing has run, at the latest by the next call. "always": the function may run twice.
    raises: Literal["never", "safely", "always"] = "never"
    insists: bool = False  # The code would not fit the memory limit as it is.
    is_step: bool = False  # It keeps state from call to call, and takes only a whole capture.
    opens_floats: bool = False  # From the start. Otherwise each is left open once it has changed.


@dataclass
class _Call:
    terms: Terms
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    variants: int  # That the capture had when the call began.
    outcome: Outcome = field(default_factory=Outcome)
    trace: Trace | None = None
    fixed_sizes: dict[str, int] = field(default_factory=dict)
    graphs: list[tuple[Any, bool]] = field(default_factory=list)  # Of a trace, as in `Whole`.
    broken_by: str | None = None  # Of a step.
    waiting: set[Allowance] = field(default_factory=set)
    failed: dict[Allowance, str] = field(default_factory=dict)

    def sizes(self) -> set[int]:
        tensors = tensors_in((self.args, self.kwargs))
        return {size for x in tensors if not x.is_nested for size in x.shape}


class _OvertakenError(Exception):
    """Another thread has made a capture that may fit. Nothing of this call has run."""


class WholeFitsError(Exception):
    """A whole capture fits, which runs without Dynamo. Nothing of this call has run."""


class NoWholeError(Exception):
    """A step has no whole capture, for this reason. Nothing of this call has run."""


class Capture:
    """Dynamo's guards, with ours on the state that it misses, say which capture fits a frame.

    A frame that none fits is captured if its allowance has room. Otherwise, and if tracing fails,
    that frame runs as it is, in its place. So no part of a call is ever made again.
    """

    def __init__(
        self,
        function: Function,
        backend: Backend,
        dynamic: bool | None = None,
        wholes: Wholes | None = None,
    ) -> None:
        """`dynamic` says whether all sizes are left open, or none. By default, the likely ones.

        `wholes` gets each capture that has no graph break. For a call that one of them fits, this
        may raise `WholeFitsError` before anything has run. A step raises that or `NoWholeError`.
        """
        self._wholes = wholes
        self._why_unsaved = "it has graph breaks" if wholes else None
        self._function = function
        self._backend = backend
        self._dynamic = dynamic
        self._allowances: BoundedTable[Allowances] = BoundedTable(_MAX_SCOPES)
        self._failure: Exception | None = None
        self._floats: dict[str, float] = {}  # By its name, the first value of each.
        self._start_afresh()

    def _start_afresh(self) -> None:
        function = self._function

        def entry(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Dynamo keeps captures by the code object, and remembers sizes by its name.
        name = f"entry{next(_numbers)}"
        self._code, self._variants = entry.__code__.replace(co_name=name), 0
        variables = {"__name__": __name__, "__builtins__": __builtins__}  # Dynamo adds its own.
        own_entry = FunctionType(self._code, variables, name, None, entry.__closure__)
        self._compiled = compiled_by(own_entry, _backend(), self._dynamic, _on_miss)

    def bound(self, terms: Terms) -> Function:
        return lambda *args, **kwargs: self.call(terms, args, kwargs)

    def call(self, terms: Terms, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._failure is not None and terms.raises != "never":
            failure, self._failure = self._failure, None
            raise failure
        if self._variants >= _MAX_VARIANTS:
            self._start_afresh()
        call, outer = _Call(terms, args, kwargs, self._variants), _running()
        function, start = self._compiled, time.perf_counter()
        if reason := obstacle() or lost_in_fork():
            if terms.insists:
                raise UnfitPlanError(reason)
            call.outcome.refusals[reason], function = None, self._function

        def run() -> Any:
            _thread.running = self, call
            while True:
                try:
                    return function(*args, **kwargs)
                except _OvertakenError:
                    call.variants = self._variants

        result = finishing(run, lambda: setattr(_thread, "running", outer))
        for allowance in call.waiting:
            allowance.repay(time.perf_counter() - start)
        for allowance, reason in call.failed.items():  # The call was not at fault.
            allowance.pause(reason)
        call.outcome.why_unsaved = self._why_unsaved
        tell(call.outcome)
        return result

    def _on_miss(self, call: _Call, frame: Any, convert: Convert) -> Any:
        models = (_models.setdefault(x, next(_numbers)) for x in call.args if _is_module(x))
        key = call.terms.spec, *models
        allowances = self._allowances.get(key) or self._allowances.remember(key, Allowances())
        allowance = allowances.of(frame.f_code)
        captures, insists = allowance.captures, call.terms.insists
        if not insists and (reason := allowances.refusal or allowance.refusal(frame, call.sizes())):
            call.waiting.add(allowance)
            call.outcome.refusals[reason] = None
            return plain_this_time()
        with tracing_lock():  # A server's first requests come together, and need one capture.
            if frame.f_code is self._code and call.variants != self._variants:
                raise _OvertakenError
            if not insists and allowance.captures != captures:
                call.outcome.refusals["another thread was capturing it"] = None
                return plain_this_time()
            if (
                frame.f_code is self._code
                and self._wholes
                and self._wholes.load(call.args, call.kwargs)
            ):
                raise WholeFitsError
            return self._capture(call, frame, convert, allowances)

    def _capture(self, call: _Call, frame: Any, convert: Convert, allowances: Allowances) -> Any:
        allowance = allowances.of(frame.f_code)
        if call.trace is None:
            call.trace = self._new_trace(call)
        trace = call.trace
        state, start, call.fixed_sizes = trace.begin(), time.perf_counter(), {}
        call.graphs, tree = [], Tree() if self._wholes and frame.f_code is self._code else None
        try:
            converted = traced(convert, trace, self._dynamic is True, tree.hooks() if tree else ())
        except own(Exception) as error:
            allowance.spend(time.perf_counter() - start, {}, set())
            allowances.refusal = trace.refusal
            if not trace.refusal and self._reports(error, call.terms, frame.f_code is self._code):
                raise
            cause = getattr(error, "inner_exception", error)  # What the backend raised.
            reason = trace.refusal or f"capturing it failed ({summary(cause)})"
            if call.terms.is_step:
                raise NoWholeError(call.broken_by or reason) from None
            call.outcome.refusals[reason], call.failed[allowance] = None, reason
            return plain_this_time()
        if has_code(converted):
            state.close(frame.f_globals)
            add_guard(converted, state.holds)
            own_frame = Frame.of(code_of(converted), frame.f_globals) if tree else None
            if tree and own_frame and len(call.graphs) == 1:
                self._why_unsaved = self._keep_whole(call, tree, state, own_frame)
            allowance.spend(time.perf_counter() - start, call.fixed_sizes, call.sizes())
            self._variants += frame.f_code is self._code
        if call.terms.is_step and self._wholes:
            if self._wholes.find(call.args, call.kwargs):
                raise WholeFitsError
            if not call.graphs and trace.last_break:
                raise NoWholeError(f"its graph breaks ({trace.last_break})")
            raise NoWholeError(self._why_unsaved or "what it reads changed during the capture")
        return converted

    def _new_trace(self, call: _Call) -> Trace:
        wholes, is_step = self._wholes, call.terms.is_step
        has_other_shapes = wholes.has_other_shapes if wholes else lambda shape: False
        openings = Openings(call.args, call.kwargs, has_other_shapes, is_step)
        is_open = self._dynamic is None
        terms = call.terms.limit, openings if is_open else None, wholes is not None, is_step
        return Trace(*terms, self._opens_float if wholes else None)

    def _opens_float(self, name: str, value: float) -> bool:
        """Most floats of a model are constants, which its kernels take in. Those stay closed."""
        has_changed = repr(self._floats.setdefault(name, value)) != repr(value)
        return has_changed or _running()[1].terms.opens_floats

    def _keep_whole(self, call: _Call, tree: Tree, state: State, frame: Frame) -> str | None:
        """Returns why it is not saved, if it cannot be."""
        assert self._wholes is not None
        try:
            flat = Flattened(tree, state, _PARAMETERS)
        except own(Exception) as error:  # Dynamo's own guards then serve.
            return str(error) if type(error) is UnflattenedError else summary(error)
        why_unsaved = None
        try:
            if current().stores:
                flat.prepare_to_save()
        except own(Exception) as error:
            why_unsaved = str(error) if type(error) is UnsavedError else summary(error)
        if not (fits := flat.function())(self._function, call.args, call.kwargs):
            return "what it reads changed during the capture"
        return self._wholes.add(Whole(flat.guards, frame, *call.graphs[0]), fits, why_unsaved)

    def _reports(self, error: Exception, terms: Terms, is_first: bool) -> bool:
        """Whether to raise a trace's error now. Before the call's first frame, nothing has run."""
        if terms.raises == "never" or not (terms.insists or is_compiler_failure(error)):
            return False
        if terms.raises == "always" or is_first:
            return True
        self._failure = error.with_traceback(None) if is_compiler_failure(error) else None
        return False


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module)


def _running() -> Any:
    """This thread's innermost capture and its call, or None."""
    return getattr(_thread, "running", None)


def _on_miss(frame: Any, convert: Convert) -> Any:
    """Dynamo keeps its callbacks for good, so they must not hold a capture, and so a model."""
    if is_never_traced(frame):
        return convert()
    capture, call = _running()
    return capture._on_miss(call, frame, convert)


def _backend() -> Backend:
    """A new one for each capture, since Dynamo tells by the backend whose code it has."""

    def backend(module: fx.GraphModule, examples: list[Any]) -> Function:
        capture, call = _running()
        if call.terms.is_step and (cause := break_of(module)):
            call.broken_by = f"its graph breaks ({cause})"
            raise NoWholeError
        call.fixed_sizes = fixed_sizes()
        targets = [node.target for node in module.graph.nodes]
        function = capture._backend(module, examples)
        switches_modes = any(is_grad_switch(x) or is_autocast_switch(x) for x in targets)
        call.graphs.append((function, switches_modes))
        if switches_modes:
            function = leaving_blocks(function)

        def run(*args: Any) -> Any:
            _running()[1].outcome.graphs += 1
            return function(*args)

        return run

    return backend
