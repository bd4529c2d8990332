"""The time that tuning may spend."""

import contextlib
from collections.abc import Iterator

from autolayout import devices


class Budget:
    """Seconds that tuning may spend, shared by the races of one call."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = devices.clock()

    def spent(self) -> float:
        return devices.clock() - self._start

    def left(self) -> float:
        return self.seconds - self.spent()

    def refund(self, seconds: float) -> None:
        """Take seconds that were spent out of the account."""
        self._start += seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave a block, such as compiling, out of the account."""
        start = devices.clock()
        try:
            yield
        finally:
            self.refund(devices.clock() - start)
