"""One thread tunes at a time, since two tunings at once would spoil each other's times."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.support.interrupts import finishing
from autolayout.torch_api.modes import in_backward

T = TypeVar("T")

_POLL_SECONDS = 0.005


@dataclass(eq=False)
class _Turn:
    thread: int
    spec: ArgumentSpec
    in_backward: bool = False

    def is_ours(self) -> bool:
        return self.thread == threading.get_ident() or (self.in_backward and in_backward())


# At most one entry. Unlike with a lock, who holds it is plain wherever an interrupt strikes.
_current: dict[None, _Turn] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_current.clear)


def in_turn(spec: ArgumentSpec, wait_seconds: float, tune: Callable[[], T]) -> T | None:
    """Run `tune`, or return None if another thread is tuning. Only this spec is worth a wait."""
    if (holder := _current.get(None)) is not None and holder.is_ours():
        return tune()
    mine, deadline = _Turn(threading.get_ident(), spec), time.monotonic() + wait_seconds

    def take() -> T | None:
        while (holder := _current.setdefault(None, mine)) is not mine:
            if holder.spec != spec or time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS)
        return tune()

    def give_back() -> None:
        if _current.get(None) is mine:
            _current.clear()

    return finishing(take, give_back)


@contextlib.contextmanager
def shared_with_backward() -> Iterator[None]:
    """Let backward tune too while this thread waits for it: an accelerator's has its own thread."""
    turn = _current.get(None)
    if turn is None or not turn.is_ours():
        yield
        return
    before, turn.in_backward = turn.in_backward, True
    try:
        yield
    finally:
        turn.in_backward = before
