"""How often code is captured again, for the calls of one spec and one model."""

from types import CodeType
from typing import Any

from autolayout.support.interrupts import own

FREE_CAPTURES = 8
REPAYMENT = 20  # Each further one waits until calls without it have taken so many times its cost.


class Allowance:
    """For one piece of code. It never runs out for good, since the state may come to rest.

    A capture that has fixed a size is not made again for each other size. Once the calls without
    it have repaid one more, that shows whether the code fixes any size, as a loop does, or had
    only singled out the first.

    Only sizes that the call's arguments have count. After a graph break, the code of a block meets
    the width of each stage of its model in one call, and each is worth a capture.
    """

    def __init__(self) -> None:
        self.captures = 0
        self._seconds = 0.0  # That the last one took.
        self._why_paused: str | None = None
        self._waited_seconds = 0.0  # In calls that were refused since the last one.
        self._fixed_sizes: dict[str, int] = {}
        self._fixes_any_size = False

    def refusal(self, frame: Any, sizes: set[int]) -> str | None:
        """Why a frame of this code, which no capture fits, is not captured now."""
        is_repaid = self._waited_seconds >= REPAYMENT * self._seconds
        is_other = any(
            _size_in(frame, x) in sizes - {size} for x, size in self._fixed_sizes.items()
        )
        if is_other and (self._fixes_any_size or not is_repaid):
            return "its code fixes a size, and it was captured for another"
        return None if is_repaid else self._why_paused

    def spend(self, seconds: float, fixed_sizes: dict[str, int], sizes: set[int]) -> None:
        fixed_sizes = {source: size for source, size in fixed_sizes.items() if size in sizes}
        earlier = self._fixed_sizes
        self._fixes_any_size |= any(earlier.get(x, size) != size for x, size in fixed_sizes.items())
        self.captures += 1
        self._seconds, self._waited_seconds, self._fixed_sizes = seconds, 0.0, fixed_sizes
        reason = f"it was captured {self.captures} times, for other values or sizes"
        self._why_paused = reason if self.captures >= FREE_CAPTURES else None

    def pause(self, reason: str) -> None:
        self._why_paused = reason

    def repay(self, seconds: float) -> None:
        self._waited_seconds += seconds


class Allowances:
    def __init__(self) -> None:
        self.refusal: str | None = None  # Why no code at all is captured any more.
        self._by_code: dict[int, tuple[CodeType, Allowance]] = {}  # Dynamo's code may not hash.

    def of(self, code: CodeType) -> Allowance:
        return self._by_code.setdefault(id(code), (code, Allowance()))[1]


def _size_in(frame: Any, source: str) -> int | None:
    from autolayout.torch_api.tracing.frames import value_in  # It imports Dynamo.

    try:
        size = value_in(frame, source)
    except own(Exception):  # This frame has no such tensor.
        return None
    return size if type(size) is int else None
