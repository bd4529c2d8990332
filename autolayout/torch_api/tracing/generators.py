"""Keeps Dynamo and Inductor from putting back the process's generators after a trace.

They save torch's generators and `random`'s, work for seconds, and restore them. Whatever other
threads drew in the meantime would be drawn again. Dynamo does the same to the default dtype, which
another thread may have set only while it loads a model, and to the switch for determinism.
"""

import random
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from autolayout.support.interrupts import finishing

T = TypeVar("T")


class _Setter:
    """A function that sets the process's state. It has a stand-in while any thread ignores it."""

    def __init__(self, holder: Any, name: str, caller: str | None = None) -> None:
        """With `caller`, only the calls from the module of that name are ignored."""
        self._holder, self._name, self._caller = holder, name, caller
        self._original: Any = None
        self._threads: dict[int, bool] = {}  # Whether it is ignored only once more.
        self._lock = threading.RLock()

    def ignore(self, once: bool = False) -> None:
        """Make this thread's calls do nothing: all until `heed`, or only the next."""
        with self._lock:
            if (present := getattr(self._holder, self._name)) != self._stand_in:
                self._original = present
            self._threads[threading.get_ident()] = once
            setattr(self._holder, self._name, self._stand_in)

    def heed(self) -> None:
        with self._lock:
            self._threads.pop(threading.get_ident(), None)
            if not self._threads and getattr(self._holder, self._name) == self._stand_in:
                setattr(self._holder, self._name, self._original)

    def _stand_in(self, *args: Any, **kwargs: Any) -> None:
        once = self._threads.get(threading.get_ident())
        caller = sys._getframe(1).f_globals.get("__name__") if self._caller else None
        if once is None or caller != self._caller:
            self._original(*args, **kwargs)
        elif once:
            self.heed()


_PYTHONS = _Setter(random, "setstate")
_TORCHS = [_Setter(home, "set_rng_state") for home in (torch.random, torch.cuda, torch.xpu)]
_TORCHS += [
    _Setter(home, name, "torch._dynamo.convert_frame")
    for home, name in (
        (torch, "set_default_dtype"),
        (torch, "use_deterministic_algorithms"),
        (torch._C, "_set_deterministic_algorithms"),
    )
]


def without_rewinding(callback: Callable[[], T]) -> T:
    """Run Dynamo's callback for a frame, and the saving and restoring that Dynamo puts around it.

    A thread that is alone in its process can undo nobody's draws, so there Dynamo has its way.
    """
    if len(sys._current_frames()) == 1:
        return callback()

    def start() -> T:
        for setter in (_PYTHONS, *_TORCHS):
            setter.ignore()
        return callback()

    def stop() -> None:
        for setter in _TORCHS:
            setter.heed()
        if _restores_after_callback():
            _PYTHONS.ignore(once=True)
        else:
            _PYTHONS.heed()

    return finishing(start, stop)


def _restores_after_callback() -> bool:
    """Whether `random` is restored by Dynamo's C++, once the callback has returned."""
    from torch._dynamo.convert_frame import preserve_global_state

    return "setstate" not in preserve_global_state(lambda: None).__code__.co_names
