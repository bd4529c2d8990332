"""A progress bar on a terminal, for work that turns out to be long."""

import sys
import time
from typing import TYPE_CHECKING

from autolayout.errors import printable
from autolayout.support.interrupts import own

if TYPE_CHECKING:
    from rich.progress import Progress

_clock = time.monotonic
_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.1
_showing = False  # One bar at a time: the outermost work that has asked for one.


class ProgressBar:
    """Call `update` as work gets done. Nothing shows, or is imported, for short work."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._due = _clock() + _QUIET_SECONDS
        self._bar: Progress | None = None

    def __enter__(self) -> "ProgressBar":
        return self

    def update(self, done: float, total: float, description: str = "") -> None:
        """With a new description, the bar shows at once."""
        now = _clock()
        if now < self._due and not description:
            return
        self._due = now + _REDRAW_SECONDS
        if self._bar is None:
            if _showing or not on_terminal():
                return
            self._bar = self._open()
        from rich.markup import escape

        text, task = escape(printable(description or self._description)), self._bar.task_ids[0]
        self._bar.update(task, completed=done, total=total, description=text, refresh=True)

    def _open(self) -> "Progress":
        global _showing
        from rich import console, progress

        # No thread of its own: it would disturb what is being timed.
        bar = progress.Progress(
            console=console.Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task("")
        bar.start()
        _showing = True
        return bar

    def __exit__(self, *exception: object) -> None:
        global _showing
        if self._bar is not None:
            self._bar.stop()
            _showing = False


def on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except own(AttributeError, ValueError):  # It is None, a bare logger, or closed.
        return False
