"""The time that tuning may spend."""

import contextlib
from collections.abc import Iterator

from autolayout.hardware import devices

_COLD_FACTOR = 6


class Budget:
    """Seconds that tuning may spend, shared by the races of one call."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = devices.clock()

    def spent(self) -> float:
        return devices.clock() - self._start

    def left(self) -> float:
        return self.seconds - self.spent()

    def refund_set_up(self, first_run: float, later_run: float) -> None:
        """Take out of the account what a first run paid beyond fresh pages and cold caches."""
        self._start += max(first_run - _COLD_FACTOR * later_run, 0.0)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave a block, such as compiling, out of the account."""
        start = devices.clock()
        try:
            yield
        finally:
            self._start += devices.clock() - start
