"""The time that tuning may spend."""

import contextlib
from collections.abc import Iterator

from autolayout.hardware import devices, load

_COLD_FACTOR = 6


class Budget:
    """Seconds that tuning may spend, shared by the races of one call.

    Time in which other processes have the core does not count, so a busy machine searches as far.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = _now()

    def spent(self) -> float:
        return _now() - self._start

    def left(self) -> float:
        return self.seconds - self.spent()

    def refund_set_up(self, first_run: float, later_run: float) -> None:
        """Take out of the account what a first run paid beyond fresh pages and cold caches."""
        self._start += max(first_run - _COLD_FACTOR * later_run, 0.0)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave a block, such as compiling, out of the account."""
        start = _now()
        try:
            yield
        finally:
            self._start += _now() - start


def _now() -> float:
    return devices.clock() - load.seconds_waited()
