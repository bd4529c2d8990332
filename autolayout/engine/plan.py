"""A decision about a call, as plain data. Importing this module does not load torch."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from autolayout.engine.spec.argument_spec import ArgumentSpec


@dataclass(frozen=True)
class Choice:
    """One way to make a call. The recipe is JSON that only its front end understands.

    A recipe may come from a stranger's bundle, so the front end validates it as it binds.
    """

    strategy: str
    recipe: dict[str, Any] = field(default_factory=dict)


NATIVE = Choice("native")
LEFT_ALONE = "left alone: "  # How the reason starts where a function must not be tuned.


@dataclass(frozen=True)
class Trial:
    """What became of one candidate."""

    name: str
    strategy: str
    status: str  # "won", "lost", "rejected" (it failed) or "skipped" (it never ran)
    seconds: float | None = None
    peak_bytes: int | None = None
    copied_bytes: int | None = None
    reason: str = ""


@dataclass(frozen=True)
class Condition:
    """Something that shaped a decision, and may pass.

    | Kind | It is gone when |
    |---|---|
    | `busy` | the machine is quiet |
    | `memory` | a call may take `nbytes` |
    | `compiler` | the compiler works |
    | `state` | a later call leaves the function's Python state as it is |
    | `guard` | never by itself, but any lasting plan takes its place in a merge |
    """

    kind: str
    text: str
    nbytes: int | None = None


@dataclass(frozen=True)
class Decision:
    """A winner, and why. With conditions it is provisional."""

    choice: Choice
    reason: str
    trials: tuple[Trial, ...] = ()
    fallback: Choice | None = None  # The best uncompiled candidate, if the winner is compiled.
    conditions: tuple[Condition, ...] = ()

    def gain(self) -> float:
        """The winner's speed over the plain call's; 1 if they were not both timed."""
        plain = next((t.seconds for t in self.trials if t.strategy == "native"), None)
        winner = next((t.seconds for t in self.trials if t.status == "won"), None)
        return plain / winner if plain and winner else 1.0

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
