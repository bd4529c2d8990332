"""The path of a run: the instructions of the user's Python code that it executed.

What the probe found holds for the path that it saw. A later run can be stopped at its first
instruction off that path, before it has done anything new.
"""

import dis
import functools
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from autolayout.engine.spec.identity import code_hash
from autolayout.engine.spec.reach import TRUSTED
from autolayout.support.interrupts import finishing, is_signal_handler

T = TypeVar("T")

KNOWN = TRUSTED | {"opt_einsum"}  # Packages whose own code is not the user's. Torch calls the last.
_OUR_WORK = tuple(
    f"autolayout.{name}"
    for name in ("engine.dispatcher", "contraction", "operators.entry", "functions.callee")
)


class Stopped(BaseException):
    """Ends a run before an effect. The function's own `except Exception` lets it by."""


def package_of_frame(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name.partition(".")[0] if type(name) is str else ""


class Path:
    """By the hash of each piece of code, a bit for the offset of each instruction that ran."""

    def __init__(self, stored: dict[str, str] | None = None) -> None:
        self._bits = {name: int(bits, 16) for name, bits in (stored or {}).items()}

    @classmethod
    def nowhere(cls) -> "Path":
        """One that every run leaves before it starts, until it is extended."""
        return cls({"": "0"})

    def stored(self) -> dict[str, str]:
        return {name: f"{bits:x}" for name, bits in self._bits.items()}

    def add(self, code: CodeType, offsets: set[int]) -> None:
        name = code_hash(code)
        self._bits[name] = self._bits.get(name, 0) | sum(1 << offset // 2 for offset in offsets)

    def extend(self, other: "Path") -> bool:
        """Returns whether the other had anything new."""
        before = self._bits
        self._bits = before | {x: before.get(x, 0) | bits for x, bits in other._bits.items()}
        self._bits.pop("", None)
        return self._bits != before

    def has(self, frame: FrameType) -> bool:
        """Whether the instruction that a frame is at lies on the path."""
        return bool(self._bits.get(code_hash(frame.f_code), 0) >> frame.f_lasti // 2 & 1)

    def keeping_to(self, work: Callable[[], T]) -> T:
        """Do `work`, and raise `Stopped` before the user's code leaves the path."""
        if not self._bits:
            return work()
        if self._bits.keys() == {""}:
            raise Stopped
        stops: list[bool] = []

        def leave(frame: FrameType) -> None:
            callers = (caller for caller, _ in traceback.walk_stack(frame))
            ours = itertools.takewhile(lambda x: x.f_code is not tracing.__code__, callers)
            if not any(is_no_part(x) or is_interjected(x) or _is_finalising(x) for x in ours):
                stops.append(True)
                raise Stopped

        def on_call(frame: FrameType, event: str, arg: Any) -> Any:
            if package_of_frame(frame) in KNOWN:
                return None
            if (bits := self._bits.get(code_hash(frame.f_code))) is None:
                leave(frame)
            if bits is None or _is_straight(frame.f_code):
                return None

            def on_step(frame: FrameType, event: str, arg: Any) -> None:
                if event == "opcode" and not bits >> frame.f_lasti // 2 & 1:
                    leave(frame)

            return stepping(frame, on_step)

        result = tracing(on_call, work)
        if stops:  # Something has swallowed it.
            raise Stopped
        return result


def is_no_part(frame: FrameType) -> bool:
    """Whether a frame, with all that it calls, is an import or work of our own."""
    module = frame.f_globals.get("__name__")
    is_ours = type(module) is str and module.startswith(_OUR_WORK)
    return is_ours or frame.f_code.co_name == "_find_and_load"


def is_interjected(frame: FrameType) -> bool:
    """Whether a frame is a signal handler's, which may start at any instruction."""
    return frame.f_back is not None and is_signal_handler(frame, frame.f_back)


def _is_finalising(frame: FrameType) -> bool:
    """The callback of a weak reference gets that reference, which is dead."""
    code = frame.f_code
    given = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    references: list[Any] = [value for value in given if issubclass(type(value), weakref.ref)]
    return code.co_name == "__del__" or any(weakref.ref.__call__(x) is None for x in references)


@functools.lru_cache(maxsize=4096)
def _is_straight(code: CodeType) -> bool:
    """Whether each run of the code executes all of it."""
    steps = dis.get_instructions(code)
    has_jumps = any(x.opcode in dis.hasjrel or x.opcode in dis.hasjabs for x in steps)
    has_handlers = bool(getattr(code, "co_exceptiontable", None))  # Python 3.10 has jumps for them.
    return not (has_jumps or has_handlers)


def stepping(frame: FrameType, on_step: Any) -> Any:
    """For a trace function: have `on_step` told of each instruction of a frame."""
    frame.f_trace_lines, frame.f_trace = False, on_step
    frame.f_trace_opcodes = True
    return on_step


def tracing(on_call: Any, work: Callable[[], T]) -> T:
    """Do `work` under a trace function, and then give a debugger its own back."""
    before = sys.gettrace()

    def start() -> T:
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless asked beforehand.
        sys.settrace(on_call)
        return work()

    return finishing(start, lambda: sys.settrace(before))
