"""What can be known of captures without importing Dynamo."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from autolayout.torch_api.dynamo import compiler_is_locked, overriding_setting
from autolayout.torch_api.modules import global_module_hooks


@dataclass
class Outcome:
    """What one call of a capture did."""

    graphs: int = 0  # That ran.
    refusals: dict[str, None] = field(default_factory=dict)  # Why code ran as it is, in order.
    why_unsaved: str | None = None  # Why a later process must capture it again.

    def why_no_graph(self) -> str:
        return next(iter(self.refusals), "Dynamo captured no operators")


# By thread: what is told of the outcome of each call.
observers: dict[int, Callable[[Outcome], None]] = {}


def tell(outcome: Outcome) -> None:
    if observers and (observe := observers.get(threading.get_ident())):
        observe(outcome)


def obstacle() -> str | None:
    """Why no capture can run now."""
    if global_module_hooks():  # Dynamo does not guard them.
        return "a global module hook is set"
    return overriding_setting()


_lost_in_fork: str | None = None


def _after_fork() -> None:
    global _lost_in_fork
    if compiler_is_locked():
        _lost_in_fork = "this process was forked while another thread was compiling"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def lost_in_fork() -> str | None:
    """Why nothing can be captured in this process, if so."""
    return _lost_in_fork


def too_long(limit: int) -> str:
    return f"it has more than {limit:,} operators"
