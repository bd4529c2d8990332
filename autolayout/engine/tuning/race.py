"""The race: warm up, check, drop those clearly behind in heats, and decide in a final."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic

from autolayout.engine.plan import NATIVE, Choice, Condition, Decision, Status, Trial
from autolayout.engine.provisional import BUSY_MACHINE, OUT_OF_MEMORY
from autolayout.engine.tuning.budget import Budget
from autolayout.engine.tuning.timing import Candidate, Payload, Sample, Timing
from autolayout.errors import summary
from autolayout.hardware.load import DISTURBED_FROM, LoadMeter
from autolayout.hardware.memory import is_out_of_memory
from autolayout.support.interrupts import finishing, own

# How much faster a challenger must be than the plain call, and a compiled one than the others.
MARGIN = 1.05
COMPILED_MARGIN = 1.15
_BUSY_MARGIN = 1.2  # Other processes also take the caches and the memory bus.

# Shorter calls are repeated within one sample.
_HEAT_SAMPLE_SECONDS = 2e-4
_FINAL_SAMPLE_SECONDS = 5e-4
_MAX_REPEATS = 100
# In the final, short calls first run untimed, since the caches are as a rival left them.
# The allocator may take turns between two blocks for a result, and each must be met a few times.
_LEAD_IN_SECONDS = 4e-3
_LEAD_IN_RUNS = 6
_ROUNDS = 9
# After so many rounds, a candidate this many times slower than the leader is dropped.
_CLEARLY_BEHIND = {1: 2.0, 2: 1.5, 4: 1.25}
# A warm-up may include this much for loading kernels or planning, as cuBLAS and cuDNN do.
_FIRST_USE_SECONDS = 1.0
_HOPELESS = 8.0
_COLD_FACTOR = 3.0
_FINAL_WITHIN = 2.5
_FINAL_ROUNDS = 2  # These run whatever the budget says, and twice as many for a lead in doubt.
_CHEAP_SHARE = 0.05  # A run that takes less of the budget is dropped only after two samples.
# Disturbed samples, from which the machine is busy. A quiet one has a stall now and then too.
_BUSY_COUNT = 3
_BUSY_SHARE = 0.12
_MAX_RETRIES, _RETRY_SECONDS = 8, 0.04  # Of a disturbed sample.

Stopwatch = Callable[[Callable[[], object]], float]


@dataclass(frozen=True)
class Verdict(Generic[Payload]):
    """The outcome of a race. Without a winner, no candidate ran."""

    winner: Candidate[Payload] | None
    fallback: Candidate[Payload] | None  # The best uncompiled one, if the winner is compiled.
    reason: str
    trials: tuple[Trial, ...]
    conditions: tuple[Condition, ...]

    def decision(self, choice_of: Callable[[Candidate[Payload]], Choice]) -> Decision:
        """The verdict as it is stored."""
        choice, fallback = (choice_of(c) if c else NATIVE for c in (self.winner, self.fallback))
        compiled = self.winner is not None and self.winner.is_compiled
        return Decision(
            choice, self.reason, self.trials, fallback if compiled else None, self.conditions
        )


class Race(Generic[Payload]):
    """Candidates `enter` one by one, `run` times them in heats, and `run_final` the leaders.

    More may enter after a `run`, so that a costly one is built only if it can still win.
    """

    def __init__(
        self,
        stopwatch: Stopwatch,
        budget: Budget,
        watches_load: bool = True,
        plain_may_win: bool = True,
        repeats: bool = True,
    ) -> None:
        """Without `repeats`, each sample is one run: the stopwatch prepares the caches for it."""
        self._repeats = repeats
        self.conditions: set[Condition] = set()  # What kept a candidate out, and may pass.
        self._stopwatch = stopwatch
        self._budget = budget
        self._plain_may_win = plain_may_win
        self._meter = LoadMeter(watches_load)
        self._timings: list[Timing] = []
        self._out: list[Trial] = []
        self._disturbances: list[bool] = []  # Of each sample's first try.

    def enter(self, candidate: Candidate[Payload]) -> Any:
        """Warm a candidate up, and return that run's result. If it raises it is out: None."""
        results = []
        try:
            seconds = self._stopwatch(lambda: results.append(candidate.run()))
        except own(Exception) as error:
            self.exclude(candidate.name, candidate.strategy, self.failure(error), Status.REJECTED)
            return None
        self._timings.append(Timing(candidate, seconds))
        return results.pop()

    def check(self, candidate: Candidate[Payload], find_fault: Callable[[], str | None]) -> bool:
        """Reject a candidate if `find_fault` gives a reason or raises. Returns whether it stays."""
        try:
            fault = find_fault()
        except own(Exception) as error:
            fault = self.failure(error)
        if fault is not None:
            self.reject(candidate, fault)
        return fault is None

    def failure(self, error: Exception) -> str:
        """Note a candidate's error, and return it as the reason for a rejection."""
        if is_out_of_memory(error):
            self.conditions.add(OUT_OF_MEMORY)
        return summary(error)

    def exclude(
        self, name: str, strategy: str, reason: str, status: Status = Status.SKIPPED
    ) -> None:
        """Record why a candidate does not take part."""
        self._out.append(Trial(name, strategy, status, reason=reason))

    def reject(self, candidate: Candidate[Payload], reason: str) -> None:
        """Take out a candidate that has entered."""
        timing = next(timing for timing in self._timings if timing.candidate is candidate)
        self._timings.remove(timing)
        self._out.append(replace(timing.trial(Status.REJECTED, reason), seconds=None))

    def best_seconds(self) -> float:
        return min((timing.seconds for timing in self._timings), default=math.inf)

    def standings(self) -> list[Candidate[Payload]]:
        """The candidates that are still in, fastest first."""
        return [timing.candidate for timing in self._ranked()]

    def time_newcomers(self) -> None:
        """Give each candidate its first sample, and the budget what it paid for first use."""
        for timing in [timing for timing in self._timings if not timing.samples]:
            at_best = (timing.warm_up - _FIRST_USE_SECONDS) * timing.candidate.scale
            if at_best <= _HOPELESS * self.best_seconds() and self._heat(timing):
                self._budget.refund_set_up(timing.warm_up, timing.run_seconds)

    def run(self, seconds: float = math.inf, rounds: int = _ROUNDS) -> None:
        """Time the candidates in turn, for at most `seconds` and what is left of the budget."""
        floor = max(self._budget.left() - seconds, 0.0)
        self.time_newcomers()
        field = [timing for timing in self._timings if timing.heats]
        for done in range(1, rounds):
            cutoff = self.best_seconds() * _CLEARLY_BEHIND.get(done, math.inf)
            field = [t for t in field if t.seconds <= cutoff or self._needs_another_sample(t)]
            if len(field) < 2 or _cost(field) > self._budget.left() - floor:
                return
            for timing in _in_turn(field, done):
                if not self._heat(timing):
                    field.remove(timing)

    def run_final(self) -> None:
        """Time the leaders and the plain call afresh, side by side, until one is clearly ahead.

        Among many candidates one will have been lucky, and a shared machine changes speed. So
        only the samples of the final decide.
        """
        self.time_newcomers()
        for timing in self._timings:
            timing.heats += timing.final.values()
            timing.final = {}
        field = self._finalists()
        for done in range(_ROUNDS):
            rivals = list(filter(self._may_win, field))
            if len(rivals if done else field) < 2 or not self._affords(field, done):
                return
            for timing in _in_turn(field, done):
                if sample := self._sample(timing, _FINAL_SAMPLE_SECONDS, _LEAD_IN_SECONDS):
                    timing.final[done] = sample
                else:
                    field.remove(timing)
            field = _still_close(field, self._may_win)

    def decide(
        self, compiled_margin: float = COMPILED_MARGIN, compiled_over_plain: float = COMPILED_MARGIN
    ) -> Verdict[Payload]:
        """Choose a finalist. The plain call stays unless another beats it by the margin."""
        plain = next((t for t in self._timings if t.candidate.is_plain), None)
        others = [timing for timing in self._ranked() if timing is not plain]
        compiled = next((t for t in others if t.candidate.is_compiled), None)
        if compiled is not None and compiled.candidate.margin > 1:
            lean = next(filter(_needs_no_margin, others), None)
            compiled = self._better(lean, compiled, compiled.candidate.margin)
        uncompiled = next((t for t in others if not t.candidate.is_compiled), None)
        uncompiled = self._better(plain if self._plain_may_win else None, uncompiled, MARGIN)
        margin = compiled_over_plain if uncompiled is plain else compiled_margin
        winner = self._better(uncompiled, compiled, margin) or plain
        if not others:
            reason = "no other candidate ran"
        elif winner is None or winner is plain:
            reason = "nothing beat the plain call by more than the noise"
        elif plain is None:
            reason = "the fastest candidate"
        else:
            reason = f"{plain.seconds / max(winner.seconds, 1e-12):.2f}x the plain call's speed"
        trials = (
            *(t.trial(Status.WON if t is winner else Status.LOST) for t in self._timings),
            *self._out,
        )
        conditions = tuple(sorted(self.conditions, key=str))
        if others and self._was_busy():
            conditions += (BUSY_MACHINE,)
        fallback = uncompiled.candidate if uncompiled and winner is compiled else None
        return Verdict(winner.candidate if winner else None, fallback, reason, trials, conditions)

    def _may_win(self, timing: Timing) -> bool:
        return self._plain_may_win or not timing.candidate.is_plain

    def _ranked(self) -> list[Timing]:
        """Finalists come first: the other times are from another moment."""
        is_busy = self._was_busy()
        return sorted(
            self._timings, key=lambda x: (not x.final, x.fastest if is_busy else x.seconds)
        )

    def _better(
        self, holder: Timing | None, challenger: Timing | None, margin: float
    ) -> Timing | None:
        if holder is None or challenger is None:
            return holder or challenger
        if bool(holder.final) != bool(challenger.final):
            return holder if holder.final else challenger
        if self._was_busy():
            margin = max(margin, _BUSY_MARGIN) if holder.candidate.is_plain else margin
            return challenger if challenger.fastest * margin < holder.fastest else holder
        return challenger if challenger.beats(holder, margin) else holder

    def _was_busy(self) -> bool:
        disturbed = self._disturbances
        return sum(disturbed) >= max(_BUSY_COUNT, _BUSY_SHARE * len(disturbed)) or any(
            timing.final and not timing.quiet_rounds() for timing in self._timings
        )

    def _finalists(self) -> list[Timing]:
        """The plain call, the best two others, and the best with and without a compiler."""
        ranked = self._ranked()
        others = [timing for timing in ranked if not timing.candidate.is_plain]
        best = min((timing.seconds for timing in ranked if self._may_win(timing)), default=0.0)
        close = [t for t in others if t.fastest <= _FINAL_WITHIN * best or self._is_cheap(t)]
        field = [timing for timing in ranked if timing.candidate.is_plain] + close[:2]
        if close:
            field += [timing for timing in close if timing.candidate.is_compiled][:1]
            field += list(filter(_needs_no_margin, close))[:1]
            field += [timing for timing in others if not timing.candidate.is_compiled][:1]
        return list(dict.fromkeys(field))

    def _affords(self, field: list[Timing], rounds_done: int) -> bool:
        if rounds_done < _FINAL_ROUNDS or _cost(field) <= self._budget.left():
            return True
        leader = min(field, key=lambda timing: timing.seconds)
        in_doubt = len(leader.quiet_rounds()) < rounds_done or any(
            len(timing.quiet_rounds()) < rounds_done or not leader.beats(timing, MARGIN**4)
            for timing in field
            if timing.candidate.is_plain and leader.seconds * MARGIN < timing.seconds
        )
        return in_doubt and rounds_done < 2 * _FINAL_ROUNDS

    def _is_cheap(self, timing: Timing) -> bool:
        return timing.run_seconds < self._budget.seconds * _CHEAP_SHARE

    def _needs_another_sample(self, timing: Timing) -> bool:
        """The second run too may pay for fresh pages, while the heap grows to its steady size."""
        if len(timing.heats) == 1 and timing.seconds <= _COLD_FACTOR * self.best_seconds():
            return True
        return (len(timing.heats) < 2 and self._is_cheap(timing)) or (
            len(timing.heats) < 3 and all(sample.disturbed for sample in timing.heats)
        )

    def _heat(self, timing: Timing) -> bool:
        sample = self._sample(timing, _HEAT_SAMPLE_SECONDS)
        if sample is not None:
            timing.heats.append(sample)
        return sample is not None

    def _sample(self, timing: Timing, seconds: float, lead_in: float = 0.0) -> Sample | None:
        """Time a candidate for about `seconds`, or once. If it raises, it is out."""
        each = max(timing.run_seconds, 1e-9) if self._repeats else math.inf
        untimed = min(int(lead_in / each), _LEAD_IN_RUNS)
        repeats = max(1, min(untimed, 3), min(_MAX_REPEATS, int(seconds / each)))
        run = timing.candidate.run
        try:
            for _ in range(untimed):
                run()
            sample = self._measure(run, repeats)
            self._disturbances.append(sample.disturbed)
            return self._best_of_retries(run, sample) if sample.disturbed else sample
        except own(Exception) as error:
            self.reject(timing.candidate, self.failure(error))
            return None

    def _best_of_retries(self, run: Callable[[], object], sample: Sample) -> Sample:
        """A single run may fit between two turns of the other processes."""
        with self._budget.paused():
            for _ in range(min(_MAX_RETRIES, int(_RETRY_SECONDS / max(sample.seconds, 1e-9)))):
                other = self._measure(run, 1)
                sample = Sample(min(sample.seconds, other.seconds), other.disturbed)
                if not sample.disturbed:
                    break
        return sample

    def _measure(self, run: Callable[[], object], repeats: int) -> Sample:
        """A disturbed run counts with this thread's CPU time, or with more if it also slept."""
        times, collects = [], gc.isenabled()

        def repeat() -> None:
            start = time.thread_time()
            for _ in range(repeats):
                run()
            times.append(time.thread_time() - start)

        def measure() -> float:
            if collects:  # After a capture, one collection takes as long as a hundred calls.
                gc.disable()
            return self._meter.waiting_share(lambda: times.append(self._stopwatch(repeat)))

        waiting = finishing(measure, gc.enable if collects else lambda: None)
        computing, elapsed = times
        if waiting <= DISTURBED_FROM:
            return Sample(elapsed / repeats)
        return Sample(min(max(computing, elapsed * (1 - waiting)), elapsed) / repeats, True)


def _needs_no_margin(timing: Timing) -> bool:
    return timing.candidate.is_compiled and timing.candidate.margin == 1


def _cost(field: list[Timing]) -> float:
    return sum(timing.run_seconds for timing in field)


def _in_turn(field: list[Timing], rounds_done: int) -> list[Timing]:
    """Alternating the order evens out what one candidate leaves in the caches for the next."""
    return field[:: -1 if rounds_done % 2 else 1]


def _still_close(field: list[Timing], may_win: Callable[[Timing], bool]) -> list[Timing]:
    """The finalists that could still win. One is out if its best is far from the leader's usual."""
    rivals = [t for t in field if t.quiet_rounds() and may_win(t)]
    if not rivals:
        return field
    leader = min(rivals, key=lambda timing: timing.seconds)

    def is_behind(timing: Timing) -> bool:
        shared = len(timing.quiet_rounds().keys() & leader.quiet_rounds().keys())
        factors = [factor for rounds, factor in _CLEARLY_BEHIND.items() if rounds <= shared]
        is_far = timing.fastest > leader.typical * min(factors, default=math.inf)
        # After a stall, the leader needs further rounds to be ahead in most of them.
        return is_far and (not timing.candidate.is_plain or leader.beats(timing, MARGIN))

    return [timing for timing in field if not is_behind(timing)]
