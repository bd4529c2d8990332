"""Whether another thread can have changed anything. If not, a change is this thread's."""

import sys
import threading
import traceback
from types import FrameType

from autolayout.engine.spec.reach import is_installed
from autolayout.functions.effects.path import package_of_frame


class Solitude:
    """Holds while the only other threads are libraries' helpers, and those stay where they wait."""

    def __init__(self) -> None:
        self._others = _others()
        workers = {thread.ident for thread in threading.enumerate() if not thread.daemon}
        self._is_given = not any(
            ident in workers or not _is_a_librarys(frame)
            for ident, (frame, _) in self._others.items()
        )

    def holds(self) -> bool:
        return self._is_given and _others() == self._others


def _others() -> dict[int, tuple[FrameType, int]]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {ident: (frame, frame.f_lasti) for ident, frame in frames.items()}


def _is_a_librarys(frame: FrameType) -> bool:
    """One that is only in the standard library, as a timer is, may be about to run anything."""
    packages = {package_of_frame(each) for each, _ in traceback.walk_stack(frame)}
    packages -= sys.stdlib_module_names
    return bool(packages) and all(map(is_installed, packages))
