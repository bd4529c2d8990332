"""How often code is captured again, for the calls of one spec and one model."""

from types import CodeType
from typing import Any

from autolayout.interrupts import own
from autolayout.torch_tracing.frames import value_in

FREE_CAPTURES = 8
_REPAYMENT = 20  # Each further one waits until calls without it have taken so many times its cost.


class Allowance:
    """For one piece of code. It never runs out for good, since the state may come to rest."""

    def __init__(self) -> None:
        self._captures = 0
        self._seconds = 0.0  # That the last one took.
        self._owed_seconds = 0.0
        self._why_owed = ""
        self._fixed_sizes: dict[str, int] = {}

    def refusal(self, frame: Any) -> str | None:
        """Why a frame of this code, which no capture fits, is not captured now."""
        if any(_differs(frame, source, size) for source, size in self._fixed_sizes.items()):
            return "its code fixes a size, and it was captured for another"
        return self._why_owed if self._owed_seconds > 0 else None

    def spend(self, seconds: float, fixed_sizes: dict[str, int]) -> None:
        self._captures += 1
        self._seconds = seconds
        self._fixed_sizes |= fixed_sizes
        if self._captures >= FREE_CAPTURES:
            self.pause(f"it was captured {self._captures} times, for other values or sizes")

    def pause(self, reason: str) -> None:
        self._owed_seconds, self._why_owed = _REPAYMENT * self._seconds, reason

    def repay(self, seconds: float) -> None:
        self._owed_seconds -= seconds


class Allowances(dict[CodeType, Allowance]):
    refusal: str | None = None  # Why no code at all is captured any more.

    def __missing__(self, code: CodeType) -> Allowance:
        return self.setdefault(code, Allowance())


def _differs(frame: Any, source: str, size: int) -> bool:
    try:
        return value_in(frame, source) != size
    except own(Exception):  # This frame has no such tensor.
        return False
