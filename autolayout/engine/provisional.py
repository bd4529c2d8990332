"""Decisions made under passing conditions: when to look at them again, and when to replace them."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import psutil

from autolayout.engine.plan import Condition, Decision, Passing, Plan
from autolayout.hardware import load
from autolayout.support.observing import observed
from autolayout.torch_api.lookup import lacking, still_holds
from autolayout.units import format_bytes

BUSY_MACHINE = Condition(Passing.BUSY, "other processes kept the cores busy")
CHANGING_INPUTS = Condition(Passing.BUSY, "the weights or other inputs changed during the trials")
OUT_OF_MEMORY = Condition(Passing.MEMORY, "memory ran out while tuning", 0)

_MAX_DECISIONS = 3  # Per spec and process, so that a condition that comes and goes costs little.
_MAX_DOUBLINGS = 12
_LOOKS_FOR_COMPILER = 5
_BUSY_RESPITE_SECONDS = 60.0
# A condition that seemed gone and was met again this often is a lasting fact.
_LASTING_AFTER = {Passing.COMPILER: 1, Passing.STATE: 2}
_SHARED = (Passing.BUSY, Passing.COMPILER)  # They hold for every call on the machine.

_heirs: dict[int, Callable[[list[Condition]], None]] = {}  # By thread.


def inheriting(decide: Callable[[], Decision]) -> Decision:
    """Make a decision, under the conditions of each provisional plan that has had a say in it.

    Those are the plans of neighbouring buckets, and of the graphs and operators inside a call.
    A name that torch lacks may have kept a candidate out, so it is a condition too.
    """
    met: dict[Condition, None] = {}
    decision = observed(_heirs, lambda _, conditions: met.update(dict.fromkeys(conditions)), decide)
    met.update({Condition(Passing.TORCH, obstacle): None for obstacle in sorted(lacking)})
    kinds = {condition.kind for condition in decision.conditions}
    return decision.under(*(condition for condition in met if condition.kind not in kinds))


def is_deciding() -> bool:
    """Whether this thread is making a decision, and so is in one of its trials."""
    return threading.get_ident() in _heirs


def pass_on(conditions: Iterable[Condition]) -> None:
    """Tell the decision that this thread is making, if any, of a plan that it rests on.

    The other conditions are a call's own: its state, and the memory that it may take.
    """
    if heir := _heirs.get(threading.get_ident()):
        heir([x for x in conditions if x.kind in _SHARED or x.nbytes == OUT_OF_MEMORY.nbytes])


def short_of_memory(wanted: int, allowed: int) -> list[Condition]:
    """The condition, if any, of a decision whose largest candidate needed `wanted` bytes.

    It ends when that fits, or already with twice the memory, since chunks may then be larger.
    """
    if wanted <= allowed:
        return []
    text = f"only {format_bytes(allowed)} of memory could be used"
    return [Condition(Passing.MEMORY, text, min(wanted, 2 * allowed + 1))]


@dataclass
class History:
    """What this process has done about one spec whose plan or binding is provisional."""

    looks: int = 0
    decisions: int = 0
    gone: set[Passing] = field(default_factory=set)  # The kinds that seemed to have passed.
    returns: Counter[Passing] = field(default_factory=Counter)

    def uses(self, decision: Decision | None = None) -> int | None:
        """How many calls a binding may serve: one at first, then twice as many each time.

        Counting them slows each call, so a compiler that stays away is left to the next process.
        """
        self.looks += 1
        kinds = {x.kind for x in decision.conditions} if decision else None
        if self.looks > _LOOKS_FOR_COMPILER and kinds == {Passing.COMPILER}:
            return None
        return 1 << min(self.looks - 1, _MAX_DOUBLINGS)

    def is_due(self, plan: Plan, is_gone: Callable[[Condition], bool]) -> bool:
        """Whether to decide again. `is_gone` knows the conditions of the call's front end."""
        if self.decisions >= _MAX_DECISIONS:
            return False

        def has_passed(condition: Condition) -> bool:
            if condition.kind is Passing.TORCH:
                return not still_holds(condition.text)
            return _is_quiet_since(plan) if condition.kind is Passing.BUSY else is_gone(condition)

        self.gone = {x.kind for x in plan.decision.conditions if has_passed(x)}
        return bool(self.gone)

    def record(self, decision: Decision) -> Decision:
        """Note a new decision, and return it without the conditions that have proved lasting."""
        self.decisions += 1
        self.returns.update(self.gone.intersection(c.kind for c in decision.conditions))
        self.gone = set()
        lasting = {kind for kind, times in _LASTING_AFTER.items() if self.returns[kind] >= times}
        passing = tuple(c for c in decision.conditions if c.kind not in lasting)
        return replace(decision, conditions=passing)


def _is_quiet_since(plan: Plan) -> bool:
    """Processes that start together keep the cores busy, and must not all tune one spec again."""
    is_fresh = plan.created > max(
        psutil.Process().create_time(), time.time() - _BUSY_RESPITE_SECONDS
    )
    return not is_fresh and not load.is_busy()
