"""A candidate, its samples, and what they say about it."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from autolayout.engine.plan import Status, Trial
from autolayout.units import format_seconds

Payload = TypeVar("Payload")

_ROUNDS_TO_WIN = 0.7  # The share of the final's rounds in which a winner must be ahead.


@dataclass(eq=False)
class Candidate(Generic[Payload]):
    """One way to make the call, ready to run on the trial inputs."""

    name: str
    strategy: str
    payload: Payload  # What its front end needs to know of it, should it win.
    run: Callable[[], Any]
    is_plain: bool = False
    is_compiled: bool = False
    peak_bytes: int | None = None
    copied_bytes: int | None = None
    scale: float = 1.0  # The whole call takes this many times as long as `run`, a slice of it.
    margin: float = 1.0  # If it is compiled: by so much it must beat those that have none.


@dataclass(frozen=True)
class Sample:
    seconds: float  # Of one run.
    disturbed: bool = False  # Its threads waited for a core, and its time is an estimate.


@dataclass(eq=False)
class Timing:
    """The warm-up is no sample: it also pays for page faults and for set-up on first use."""

    candidate: Candidate[Any]
    warm_up: float
    heats: list[Sample] = field(default_factory=list)
    final: dict[int, Sample] = field(default_factory=dict)  # By round.

    @property
    def samples(self) -> list[Sample]:
        return [*self.heats, *self.final.values()]

    @property
    def seconds(self) -> float:
        """The estimate for the whole call."""
        return self.run_seconds * self.candidate.scale

    @property
    def run_seconds(self) -> float:
        """Noise only adds time, and the minimum rewards luck: take the mean of the faster half."""
        times = _quiet_times(self.final.values() or self.heats)
        if len(times) < 2 and not self.final:
            return min([self.warm_up, *times])
        return statistics.fmean(sorted(times)[: (len(times) + 1) // 2])

    @property
    def fastest(self) -> float:
        """The least time seen, for the whole call."""
        times = [self.warm_up, *(sample.seconds for sample in self.samples)]
        return min(times) * self.candidate.scale

    @property
    def typical(self) -> float:
        """A time for the whole call that no single lucky sample can lower."""
        usual = statistics.median_high(_quiet_times(self.samples)) * self.candidate.scale
        return max(usual, self.seconds)

    def quiet_rounds(self) -> dict[int, float]:
        """The whole call's time in each round of the final that nothing disturbed."""
        scale = self.candidate.scale
        return {
            n: sample.seconds * scale for n, sample in self.final.items() if not sample.disturbed
        }

    def beats(self, holder: "Timing", margin: float) -> bool:
        """Whether it is faster by the margin, and was ahead in most rounds that both ran."""
        ours, theirs = self.quiet_rounds(), holder.quiet_rounds()
        ahead = [ours[n] < theirs[n] for n in ours.keys() & theirs.keys()]
        return self.seconds * margin < holder.seconds and sum(ahead) >= _ROUNDS_TO_WIN * len(ahead)

    def trial(self, status: Status, reason: str = "") -> Trial:
        candidate = self.candidate
        return Trial(
            candidate.name,
            candidate.strategy,
            status,
            self.seconds,
            candidate.peak_bytes,
            candidate.copied_bytes,
            reason or self._final_text(),
        )

    def _final_text(self) -> str:
        """Such as `final: 1.2 ms, 3.5 ms (disturbed), 1.1 ms`."""
        times = [
            format_seconds(sample.seconds * self.candidate.scale)
            + " (disturbed)" * sample.disturbed
            for sample in self.final.values()
        ]
        return f"final: {', '.join(times)}" if times else ""


def _quiet_times(samples: Iterable[Sample]) -> list[float]:
    """The times of the undisturbed samples or, if there are none, of all."""
    samples = list(samples)
    return [s.seconds for s in samples if not s.disturbed] or [s.seconds for s in samples]
