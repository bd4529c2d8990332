"""Watches the Python side of one run, in this thread alone: what it calls, and what it changes.

A profile function sees each piece of code before it runs, and each call into C. A trace function
sees each instruction of the user's code. Our own code, imports, and what those call do not count.
"""

import contextlib
import contextvars
import cProfile
import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

from autolayout.engine.spec.containers import tensors_in
from autolayout.engine.spec.identity import short_name
from autolayout.engine.spec.looking import COLLECTIONS
from autolayout.engine.spec.reach import reach_of
from autolayout.functions.effects.findings import Findings
from autolayout.functions.effects.path import (
    KNOWN,
    Path,
    Stopped,
    is_interjected,
    is_no_part,
    package_of_frame,
    stepping,
    tracing,
)
from autolayout.functions.effects.safe_calls import READERS, is_safe_call
from autolayout.functions.effects.snapshot import Snapshot
from autolayout.functions.effects.stores import catches_everything, stores_in
from autolayout.functions.effects.threads import Solitude
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.support.interrupts import finishing
from autolayout.torch_api.modules import global_module_hooks

T = TypeVar("T")
# Is told of a tensor that goes to NumPy, and whether a rehearsal does not know what for.
OnMemory = Callable[[Tensor, bool], None]

# The functions of the standard library through which every warning and every log record goes.
_NOTICES = {
    ("warnings", "_showwarnmsg"): "it shows a warning",
    ("_py_warnings", "_showwarnmsg"): "it shows a warning",
    ("logging", "_log"): "it logs",
    ("logging", "handle"): "it logs",
}
# The parts of torch that read and write files.
_UNSAFE_MODULES = ("torch.serialization", "torch.hub", "torch.utils.tensorboard")


PROFILED = "a profiler of Python's stack is running, so its effects cannot be watched"


def is_profiled() -> bool:
    """Whether a profiler written in C, which cannot be put back, has this thread's hook."""
    hook = sys.getprofile()
    return not (hook is None or callable(hook) or isinstance(hook, cProfile.Profile))


class Watch:
    """A rehearsal is stopped before its first effect, or else that is undone at its end.

    Only a thread that is alone undoes anything. Beside others, a rehearsal is also stopped before
    it writes to Python state, except on the path `harmless`, where that has changed nothing.
    """

    def __init__(
        self,
        function: Function,
        call: Invocation,
        is_rehearsal: bool = False,
        harmless: Path | None = None,
    ) -> None:
        self.findings = Findings()
        self.stopped = False
        self.reads_values: str | None = None  # By a method of tensors that is no operator.
        self._others_hook: Any = None  # The profile function of someone else, which goes on.
        self._was_signalled = False
        self._on_memory: OnMemory | None = None
        self._solitude = Solitude()  # First, since a thread may write to something and end.
        self.reach = reach_of(function, *call.others, *global_module_hooks())
        self.snapshot = Snapshot(self.reach.bindings, call)
        self.snapshot.add((function, global_module_hooks()), "its own state")
        self._is_rehearsal, self._harmless = is_rehearsal, harmless or Path()
        self._is_first = is_rehearsal and harmless is None  # No real call has shown what it does.
        self.may_undo = is_rehearsal and self._solitude.holds()
        self._entered: dict[tuple[int, int], CodeType] = {}  # Kept, so that no `id` is reused.
        self._steps: dict[CodeType, set[int]] = defaultdict(set)
        self._muted: FrameType | None = None
        self._is_running = False

    def note(self, effect: str, may_be_set_up: bool = False, is_notice: bool = False) -> None:
        """An effect is about to happen, or in the real call has."""
        self.findings.add_effect(effect, may_be_set_up, is_notice)
        if self._is_rehearsal:
            self.stopped = True
            raise Stopped

    def run(self, work: Callable[[], T], on_memory: OnMemory | None = None) -> T | None:
        """None if `work` was stopped. Torch's code counts too, if `Invocation.apply` calls it."""
        before, collects, can_watch = sys.getprofile(), gc.isenabled(), not is_profiled()
        is_ours = isinstance(getattr(before, "__self__", None), Watch)
        self._others_hook = before if callable(before) and not is_ours else None

        def start() -> T | None:
            self._on_memory, self._is_running = on_memory, True
            gc.disable()  # What an old object does as it is freed is not the function's effect.
            with contextlib.suppress(Stopped):
                if not can_watch:
                    self.note(PROFILED, may_be_set_up=True)
                    return work()
                sys.setprofile(self._on_event)
                result = tracing(self._on_call, work)
                return None if self.stopped else result  # A bare `except` lets nothing by.
            return None

        def end() -> None:
            self._is_running = False
            if can_watch:
                sys.setprofile(before if callable(before) else None)
            if isinstance(before, cProfile.Profile):
                before.enable()
            if collects:
                gc.enable()
            self._on_memory = self._muted = None  # A cycle would keep the call's tensors alive.
            self._conclude()

        if self._is_rehearsal:
            return contextvars.copy_context().run(finishing, start, end)
        return finishing(start, end)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work of ours that may be timed."""
        is_on, trace = sys.getprofile() == self._on_event, sys.gettrace()
        try:
            if is_on:
                sys.settrace(None)
                sys.setprofile(self._others_hook)
            yield
        finally:
            # After an interrupt, this may run only when the generator is collected.
            if is_on and self._is_running:
                sys.setprofile(self._on_event)
                sys.settrace(trace)

    def _conclude(self) -> None:
        for code, offsets in self._steps.items():
            self.findings.path.add(code, offsets)
        is_alone = self._solitude.holds() and not self._was_signalled
        if changed := self.snapshot.change(is_alone):
            self.findings.add_effect(f"it changes Python state ({changed})", may_be_set_up=True)
            self.findings.keeps_state |= self.snapshot.has_lost_a_tensor()
            if self.may_undo and is_alone:
                self.snapshot.restore()

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._others_hook is not None:
            self._others_hook(frame, event, arg)
        if self._muted is not None:
            if event == "return" and frame is self._muted:
                self._muted = None
        elif event == "call":
            self._on_frame(frame)
        elif event == "c_call" and (caller := _users_frame(frame)) is not None:
            self._on_c_call(arg, caller, is_direct=frame is caller)
        elif event == "return" and frame.f_code in self.snapshot.cached:
            self._on_return(frame, arg)

    def _on_return(self, frame: FrameType, result: Any) -> None:
        """What a cached function returns is outside state from now on."""
        if self._is_rehearsal and tensors_in(result):  # It may be fake, or randomly drawn.
            self.note("it caches a tensor", may_be_set_up=True)
        self.snapshot.add(result, frame.f_code.co_name)

    def _on_frame(self, frame: FrameType) -> None:
        code, package = frame.f_code, package_of_frame(frame)
        if is_no_part(frame):
            self._muted = frame
        elif package not in KNOWN and is_interjected(frame):
            self._muted, self._was_signalled = frame, True
        elif reason := _NOTICES.get((package, code.co_name)):
            if _users_frame(frame):
                self.note(reason, may_be_set_up=True, is_notice=True)
            self._muted = frame
        elif (key := (id(code), id(frame.f_globals))) not in self._entered and _users_frame(frame):
            self._entered[key] = code
            if package == "torch" and frame.f_globals["__name__"].startswith(_UNSAFE_MODULES):
                self.note(f"it calls {frame.f_globals['__name__']}", may_be_set_up=True)
            if package not in KNOWN and catches_everything(code):
                self._on_fragile("it catches every exception")
            if package not in KNOWN and _ends_a_block(frame):
                self.findings.is_fragile = True
            self.snapshot.enter(code, None if package in KNOWN else frame.f_globals)
            if self.snapshot.hidden is not None:
                reason = f"it names something whose state cannot be seen ({self.snapshot.hidden})"
                self.snapshot.hidden = None
                self.note(reason)
            exposed = self.snapshot.exposed if self._is_first else ()
            if not all(self.may_undo and state.write for state in exposed):
                self.note("it may write to an array, or set up a lazy module")

    def _on_fragile(self, reason: str) -> None:
        self.findings.is_fragile = True
        if self._is_first:
            self.note(reason)

    def _on_c_call(self, function: Any, caller: FrameType, is_direct: bool) -> None:
        if not issubclass(type(function), BuiltinFunctionType):
            return
        owner, name = function.__self__, function.__name__
        if issubclass(type(owner), Tensor) and name in ("numpy", "tolist"):
            self.reads_values = name
            if name == "numpy" and self._on_memory:
                self._on_memory(owner, self._is_rehearsal and not self._harmless.has(caller))
        elif name == "acquire" and is_direct and is_safe_call(function):
            self._on_fragile("it takes a lock")
        elif function in (setattr, delattr):
            self._on_store(caller)
        elif issubclass(type(owner), (dict, *COLLECTIONS)):
            if name not in READERS and self.snapshot.holds(owner):
                self._on_store(caller)
        elif not (is_safe_call(function) or self._is_own_generator(owner)):
            reason = f"it calls {short_name(function)}, which is not known to be free of effects"
            self.note(reason, may_be_set_up=True)

    def _is_own_generator(self, owner: Any) -> bool:
        """Whether the run itself has made it."""
        defaults = (torch.default_generator, *torch.cuda.default_generators)
        is_new = not self.snapshot.holds(owner) and all(owner is not each for each in defaults)
        return type(owner) is torch.Generator and is_new

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._muted is not None or package_of_frame(frame) in KNOWN:
            return None
        steps = self._steps[frame.f_code]
        stores = stores_in(frame.f_code)

        def on_step(frame: FrameType, event: str, arg: Any) -> None:
            steps.add(at := max(frame.f_lasti, 0))
            if at in stores and self._is_outside(frame, stores[at]):
                self._on_store(frame)

        return stepping(frame, on_step)

    def _is_outside(self, frame: FrameType, variable: str | None) -> bool:
        """Writes to tensors are operators, which are the probe's to judge."""
        variables = frame.f_locals if variable in frame.f_locals else frame.f_globals
        if variable not in variables:  # It starts from a built-in function, such as `type`.
            return True
        value = variables[variable]
        return self.snapshot.holds(value) and not issubclass(type(value), Tensor)

    def _on_store(self, frame: FrameType) -> None:
        self.findings.is_fragile = True
        if self._is_rehearsal and not self.may_undo and not self._harmless.has(frame):
            self.note("it changes Python state", may_be_set_up=True)


def _ends_a_block(frame: FrameType) -> bool:
    """Whether a frame is that of a context manager, which has something to put back."""
    is_generator = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
    is_managed = is_generator and package_of_frame(frame.f_back or frame) == "contextlib"
    return is_managed or frame.f_code.co_name == "__exit__"


def _users_frame(frame: FrameType | None) -> FrameType | None:
    """The frame of the user's on whose behalf a frame runs. None if it runs on ours."""
    while frame is not None:
        package = package_of_frame(frame)
        if package not in KNOWN or frame.f_code is Invocation.apply.__code__:
            return frame
        if package == "autolayout":
            return None
        frame = frame.f_back
    return None
