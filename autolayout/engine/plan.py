"""A decision about a call, as plain data. Importing this module does not load torch."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.support.words import Word


@dataclass(frozen=True)
class Choice:
    """One way to make a call. The recipe is JSON that only its front end understands.

    A recipe may come from a stranger's bundle, so the front end validates it as it binds.
    """

    strategy: str
    recipe: dict[str, Any] = field(default_factory=dict)


NATIVE = Choice("native")


class Source(Word):
    """Where a call's decision comes from."""

    TUNED = "tuned"
    CACHE = "cache"
    UNTUNED = "untuned"


class Status(Word):
    WON = "won"
    LOST = "lost"
    REJECTED = "rejected"  # It raised or differed.
    SKIPPED = "skipped"  # It never ran.
    UNKNOWN = "unknown"  # A later release wrote it.


class Skip(Word):
    """The reasons for skipping a candidate that say nothing new about its worth."""

    KEEPS_LOSING = "it has gained nothing in other buckets of this call"
    NOTHING_TO_COPY = "no argument would be copied"
    BUDGET_SPENT = "the tuning budget was spent"


class Passing(Word):
    """The kinds of condition, and when each is gone."""

    BUSY = "busy"  # The machine is quiet.
    MEMORY = "memory"  # A call may take the condition's `nbytes`.
    COMPILER = "compiler"  # The compiler works.
    TORCH = "torch"  # Torch has the private name that it lacked.
    STATE = "state"  # A later call leaves the function's Python state as it is.
    GUARD = "guard"  # Never by itself, but any lasting plan takes its place in a merge.
    UNKNOWN = "unknown"  # Never: a later release wrote it.


class Cause(Word):
    """How a decision came about, where code acts on that. A value is the wording of a reason."""

    LEFT_ALONE = "left alone: {}"  # The function must not be tuned.
    GUIDED = "{}, in a short race after a neighbouring bucket"
    ADOPTED = "{}, after a neighbouring bucket and not timed"
    BUSY = "another tuning is under way"
    NOT_DUE = 'the mode is "lazy", and its calls have not yet cost what tuning would'


@dataclass(frozen=True)
class Trial:
    """What became of one candidate."""

    name: str
    strategy: str
    status: Status
    seconds: float | None = None
    peak_bytes: int | None = None
    copied_bytes: int | None = None
    reason: str | Skip = ""


@dataclass(frozen=True)
class Condition:
    """Something that shaped a decision, and may pass."""

    kind: Passing
    text: str
    nbytes: int | None = None


@dataclass(frozen=True)
class Decision:
    """A winner, and why. With conditions it is provisional."""

    choice: Choice
    reason: str  # For people to read. Code looks at `cause`.
    trials: tuple[Trial, ...] = ()
    fallback: Choice | None = None  # The best uncompiled candidate, if the winner is compiled.
    conditions: tuple[Condition, ...] = ()
    cause: Cause | None = None

    @property
    def why(self) -> str:
        """The whole reason, with its cause."""
        return self.reason if self.cause is None else self.cause.format(self.reason)

    def plain_trial(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.strategy == "native"), None)

    def winning_trial(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.status is Status.WON), None)

    def all_trials(self) -> tuple[Trial, ...]:
        """Its trials or, if nothing was tried, one that stands for its choice."""
        winner = self.choice.strategy
        return self.trials or (Trial(winner, winner, Status.WON, reason=self.why),)

    def gain(self) -> float:
        """The winner's speed over the plain call's; 1 if they were not both timed."""
        plain, winner = (x and x.seconds for x in (self.plain_trial(), self.winning_trial()))
        return plain / winner if plain and winner else 1.0

    def after_neighbour(self) -> "Decision":
        """The same decision, as one for which a neighbouring bucket's plan spared the search."""
        is_timed = any(trial.seconds for trial in self.trials)
        return replace(self, cause=Cause.GUIDED if is_timed else Cause.ADOPTED)

    def under(self, *conditions: Condition) -> "Decision":
        """The same decision with further conditions."""
        return replace(self, conditions=(*self.conditions, *conditions))


@dataclass(frozen=True)
class Plan:
    """The decision for a spec: what the store keeps and bundles carry."""

    spec: ArgumentSpec
    effort: str
    decision: Decision
    created: float = field(default_factory=time.time, compare=False)
