"""Exceptions that come from outside a call: Ctrl-C, and the time-outs of servers and task queues.

They can surface at any line, and in any class. So a handler that goes on after an error names its
classes through `own`, and what must be undone goes through `finishing`.
"""

import dis
import functools
import importlib
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)
T = TypeVar("T")

_RAISES = ("RAISE_VARARGS", "RERAISE")


def own(*kinds: type[E]) -> tuple[type[E], ...]:
    """For an `except` clause: these classes, unless the exception is an interrupt.

    With `except own(OSError):`, a full disk is handled, while the `TimeoutError` of a signal
    handler, which is an `OSError` too, passes. An interrupt that a library has wrapped in an error
    of its own is raised again as it was.
    """
    error = sys.exc_info()[1]
    if error is None or not isinstance(error, kinds):
        return kinds
    if _is_interrupt(error):
        return ()
    # An exception that the caller is handling is also in the chain, but was raised before.
    cause, trying = error.__context__, sys._getframe(1)
    while cause is not None and _was_caught_below(cause, trying, error):
        if _is_interrupt(cause):
            raise cause from None
        cause = cause.__context__
    return kinds


def faults_of(error: Any) -> list[Any]:
    """The faults of pydantic's `ValidationError`. It takes an interrupt in a validator for one."""
    faults = error.errors(include_url=False)
    for cause in (fault.get("ctx", {}).get("error") for fault in faults):
        if isinstance(cause, BaseException) and _is_interrupt(cause):
            raise cause from None
    return faults


class suppress:
    """`contextlib.suppress`, except for interrupts."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and not _is_interrupt(error)


def finishing(work: Callable[[], T], clean_up: Callable[[], object]) -> T:
    """`try: work() finally: clean_up()`, where an interrupt cannot cut the cleaning short.

    `clean_up` may run twice, and must cope with `work` having stopped at any point.
    """
    done = False
    try:
        try:
            return work()
        finally:
            clean_up()
            done = True
    finally:
        if not done:
            clean_up()


def import_whole(name: str) -> None:
    """Import a large package. An interrupt would leave it half imported, and broken for good.

    So a thread does it, which no signal reaches. An interrupt still ends the wait at once.
    """
    if name not in sys.modules:
        thread = threading.Thread(target=importlib.import_module, args=(name,), name="autolayout")
        thread.start()
        thread.join()
    importlib.import_module(name)  # This waits for an earlier thread, or raises its error.


def unwind(error: BaseException) -> None:
    """If this is an interrupt, let go of what our finished frames hold.

    A notebook keeps the last traceback. Through it, a context manager that was cut off between
    its generator's `yield` and its block would keep its lock or its database connection.
    """
    if not _is_interrupt(error):
        return
    for entry in _entries(error.__traceback__):
        frame = entry.tb_frame
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("autolayout", "contextlib"):
            try:
                frame.clear()
            except RuntimeError:  # It is still running.
                continue
            frame.f_locals  # noqa: B018  Before Python 3.13 this is a copy, which reading renews.


def _was_caught_below(cause: BaseException, trying: FrameType, error: BaseException) -> bool:
    """Whether `cause` ended in a frame that `trying` had called."""
    if cause.__traceback__ is None:
        return False
    catcher = cause.__traceback__.tb_frame
    callers = (frame for frame, _ in traceback.walk_stack(catcher))
    passed = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return catcher is not trying and (catcher in passed or trying in callers)


def _is_interrupt(error: BaseException) -> bool:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return True
    entries = list(_entries(error.__traceback__))
    if not entries:
        return False
    if len(entries) == 1:  # No handler ran.
        return _was_sent(error, entries[0])
    frames = [entry.tb_frame for entry in entries]
    handlers = {id(_code_of(signal.getsignal(number))) for number in range(1, signal.NSIG)}
    return _was_sent(error, entries[-1]) or any(
        id(frame.f_code) in handlers or is_signal_handler(frame, caller)
        for caller, frame in itertools.pairwise(frames)
    )


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not hasattr(handler, "__code__") and callable(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def is_signal_handler(frame: FrameType, caller: FrameType) -> bool:
    """A signal handler gets the frame that it interrupts. That shows it even if it is not set."""
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    arguments += [item for value in arguments if type(value) is tuple for item in value]
    pairs = itertools.pairwise(arguments)
    return any(given is caller and isinstance(number, int) for number, given in pairs)


def _was_sent(error: BaseException, last: TracebackType) -> bool:
    """Whether another thread sent it: then it has no message, and no `raise` statement."""
    if error.args or str(error) or isinstance(error, MemoryError | StopIteration):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] not in _RAISES
