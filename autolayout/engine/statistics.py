"""What this process has tuned, loaded and left alone."""

from collections import Counter
from dataclasses import dataclass

from autolayout.engine.plan import Cause, Decision, Source
from autolayout.engine.spec.argument_spec import OPERATOR, ArgumentSpec

_MAX_SPECS = 50_000
_MAX_MISSES = 1000


@dataclass(frozen=True)
class Miss:
    """A spec that ran without a plan.

    Attributes:
        function: The function's name, or the equation.
        reason: Why it was not tuned.
        differences: For each field in which the nearest stored spec differs, its value in the
            call and in that spec. Empty if nothing is stored for the function.
        spec: The key of the call.
    """

    function: str
    reason: str
    differences: dict[str, tuple[str | None, str | None]]
    spec: ArgumentSpec


@dataclass(frozen=True)
class Stats:
    """Counts of specs in this process, the time of tuning and of compiling, and misses."""

    tuned: int
    loaded: int
    untuned: int
    tuning_seconds: float
    misses: list[Miss]
    left_alone: int = 0  # Specs that run the plain call since they cannot be tuned safely.
    compiling_seconds: float = 0.0
    operators: int = 0  # Specs of operators that have a plan, tuned here or loaded.


class Ledger:
    """Counts each spec once per source. A spec that gets a plan stops counting as untuned."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.tuning_seconds = self.compiling_seconds = 0.0
        self.misses: dict[ArgumentSpec, Miss] = {}
        self._untuned: set[int] = set()  # Hashes, which keep a long-running server small.
        self._inner: set[int] = set()  # Those among them that are part of a dispatched call.
        self._left_alone: set[int] = set()

    def note(self, spec: ArgumentSpec, decision: Decision) -> None:
        """Keep track of whether a spec is left alone, whatever the source of its decision."""
        if decision.cause is not Cause.LEFT_ALONE:
            self._left_alone.discard(hash(spec))
        elif len(self._left_alone) < _MAX_SPECS:
            self._left_alone.add(hash(spec))

    def planned(self, spec: ArgumentSpec, source: Source, is_inner: bool = False) -> None:
        self.counts[source] += not is_inner
        self.counts[spec.kind] += 1
        self._inner.discard(hash(spec))
        self._untuned.discard(hash(spec))
        self.misses.pop(spec, None)

    def is_new_miss(self, spec: ArgumentSpec) -> bool:
        return hash(spec) not in self._untuned and len(self._untuned) < _MAX_SPECS

    def missed(self, miss: Miss, is_inner: bool = False) -> None:
        if is_inner:
            self._inner.add(hash(miss.spec))
        self._untuned.add(hash(miss.spec))
        if len(self.misses) < _MAX_MISSES:
            self.misses[miss.spec] = miss

    def snapshot(self) -> Stats:
        return Stats(
            tuned=self.counts[Source.TUNED],
            loaded=self.counts[Source.CACHE],
            untuned=len(self._untuned) - len(self._inner),
            tuning_seconds=self.tuning_seconds,
            misses=list(self.misses.values()),
            left_alone=len(self._left_alone),
            compiling_seconds=self.compiling_seconds,
            operators=self.counts[OPERATOR],
        )


ledger = Ledger()


def stats() -> Stats:
    """What this process has tuned, loaded from the store, and run without a plan.

    >>> import autolayout, torch
    >>> before = autolayout.stats().untuned
    >>> with autolayout.configure(mode="frozen"):
    ...     _ = autolayout.einsum("abc,cba->b", torch.ones(2, 3, 4), torch.ones(4, 3, 2))
    >>> autolayout.stats().untuned - before
    1
    """
    return ledger.snapshot()
