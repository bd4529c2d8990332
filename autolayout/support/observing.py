"""Tables, by thread, of who is told of a call as it runs."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from autolayout.support.interrupts import finishing

T = TypeVar("T")


def observed(observers: dict[Any, Any], observe: Callable[..., Any], work: Callable[[], T]) -> T:
    """Do `work` with this thread's observer replaced. The new one first gets the old, or None."""
    thread = threading.get_ident()
    outer = observers.get(thread)

    def start() -> T:
        observers[thread] = lambda *args: observe(outer, *args)
        return work()

    def stop() -> None:
        if outer is None:
            observers.pop(thread, None)
        else:
            observers[thread] = outer

    return finishing(start, stop)
