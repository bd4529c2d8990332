"""Which calls of operators are tuned: all under a patch, and those inside a dispatched call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from autolayout.interrupts import finishing
from autolayout.lazy import lazy
from autolayout.torch_dispatcher import set_thread_key, set_thread_state, thread_key, thread_state

T = TypeVar("T")


@dataclass(frozen=True)
class Cover:
    """The terms on which operators are tuned."""

    is_inner: bool  # Inside a dispatched call, which has a plan and a count of its own.
    is_asked_for: bool = True  # Only then does a missing plan raise in the mode "strict".
    room: int | None = None  # What a memory limit leaves for candidates and copies of weights.
    resumes: "Cover | None" = None  # If set, nothing is covered now: a candidate is running.

    @lazy
    def paused(self) -> "Cover":
        return replace(self, resumes=self)

    def enter(self) -> None:
        """Cover this thread. Its kernels must have been registered."""
        set_thread_state(self)
        set_thread_key(True, False)

    def run(self, work: Callable[[], T]) -> T:
        state, key = thread_state(), thread_key()

        def covered() -> T:
            self.enter()
            return work()

        def leave() -> None:
            set_thread_key(*key)
            set_thread_state(state)

        return finishing(covered, leave)


everywhere: list[Cover | None] = [None]  # That of a patch.


def active() -> Cover | None:
    cover = thread_state() or everywhere[0]
    return None if cover is None or cover.resumes else cover


def pausing(work: Callable[[], T]) -> T:
    """Run `work` with torch's own operators."""
    cover = active()
    return work() if cover is None else _in_state(cover.paused, work)


def resuming(function: Callable[..., T], *args: Any) -> T:
    """For a candidate: call operators that have plans of their own."""
    state = thread_state()
    return _in_state(state and state.resumes, lambda: function(*args))


def _in_state(state: Cover | None, work: Callable[[], T]) -> T:
    before = thread_state()

    def run() -> T:
        set_thread_state(state)
        return work()

    return finishing(run, lambda: set_thread_state(before))
