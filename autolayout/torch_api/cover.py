"""Which calls of operators are tuned: all under a patch, and those inside a dispatched call."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from autolayout.support.interrupts import finishing
from autolayout.support.lazy import lazy
from autolayout.torch_api.dispatcher import (
    set_thread_key,
    set_thread_state,
    thread_key,
    thread_state,
)

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Cover:
    """The terms on which operators are tuned. `cover_of` makes equal ones one object."""

    is_inner: bool  # Inside a dispatched call, which has a plan and a count of its own.
    is_asked_for: bool = True  # Only then does a missing plan raise in the mode "strict".
    room: int | None = None  # What a memory limit leaves for candidates and copies of weights.
    tunes: bool = True  # Else it only notes that there are long operators.
    resumes: "Cover | None" = None  # If set, nothing is covered now: a candidate is running.

    @lazy
    def paused(self) -> "Cover":
        return replace(self, resumes=self)

    @lazy
    def noting(self) -> "Cover":
        return replace(self, tunes=False)

    def enter(self) -> None:
        """Cover this thread. Its kernels must have been registered."""
        set_thread_key(True, False)
        set_thread_state(self)

    def run(self, work: Callable[[], T]) -> T:
        state, key = thread_state(), thread_key()

        def covered() -> T:
            self.enter()
            return work()

        def leave() -> None:
            set_thread_key(*key)
            set_thread_state(state)

        return finishing(covered, leave)


cover_of = functools.lru_cache(maxsize=256)(Cover)
everywhere: list[Cover | None] = [None]  # That of a patch.


def active() -> Cover | None:
    cover = thread_state() or everywhere[0]
    return None if cover is None or cover.resumes else cover


def pausing(function: Callable[..., T], *args: Any) -> T:
    """Call a function with torch's own operators."""
    cover = active()
    return function(*args) if cover is None else _in_state(cover.paused, function, args)


def resuming(function: Callable[..., T], *args: Any) -> T:
    """For a candidate: call operators that have plans of their own."""
    state = thread_state()
    return _in_state(state and state.resumes, function, args)


def _in_state(state: Cover | None, function: Callable[..., T], args: tuple[Any, ...]) -> T:
    """This is `finishing`, written out for speed."""
    before, is_back = thread_state(), False
    try:
        try:
            set_thread_state(state)
            return function(*args)
        finally:
            set_thread_state(before)
            is_back = True
    finally:
        if not is_back:
            set_thread_state(before)
