"""The gain of a plan, from the times that its tuning recorded."""

from collections.abc import Iterable
from dataclasses import dataclass

from autolayout.plan import Trial


@dataclass(frozen=True)
class Timings:
    """Seconds per call; None for a candidate that was not timed."""

    plain: float | None = None
    winner: float | None = None

    @classmethod
    def of(cls, trials: Iterable[Trial], strategy: str) -> "Timings":
        """`strategy` is the one in use, which is not the winner where that cannot be compiled."""
        timed = [(trial.strategy, trial.seconds) for trial in trials if trial.seconds]
        return cls(
            min((seconds for name, seconds in timed if name == "native"), default=None),
            min((seconds for name, seconds in timed if name == strategy), default=None),
        )

    @property
    def gain(self) -> float | None:
        return self.plain / self.winner if self.plain and self.winner else None
