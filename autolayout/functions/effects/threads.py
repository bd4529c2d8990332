"""Whether another thread can have changed anything. If not, a change is this thread's."""

import sys
import threading
import traceback
from types import FrameType

from autolayout.functions.effects.path import package_of_frame
from autolayout.spec.reach import TRUSTED, is_installed


class Solitude:
    """Holds while the only other threads are libraries' helpers, and those stay where they wait."""

    def __init__(self) -> None:
        self._others = _others()
        workers = {thread.ident for thread in threading.enumerate() if not thread.daemon}
        self._is_given = not any(
            ident in workers or _runs_users_code(frame)
            for ident, (frame, _) in self._others.items()
        )

    def holds(self) -> bool:
        return self._is_given and _others() == self._others


def _others() -> dict[int, tuple[FrameType, int]]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {ident: (frame, frame.f_lasti) for ident, frame in frames.items()}


def _runs_users_code(frame: FrameType) -> bool:
    packages = {package_of_frame(each) for each, _ in traceback.walk_stack(frame)}
    return not all(map(is_installed, packages - TRUSTED))
