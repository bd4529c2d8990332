"""The way of a call whose signature is new: spec, store, tuner, bind. All front ends share it."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from autolayout.engine import misses
from autolayout.engine.call import Call
from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import NATIVE, Cause, Choice, Condition, Decision, Passing, Plan, Source
from autolayout.engine.provisional import BUSY_MACHINE, History, inheriting, pass_on
from autolayout.engine.report import Report
from autolayout.engine.signatures import Count
from autolayout.engine.spec.argument_spec import GRAPH, ArgumentSpec
from autolayout.engine.statistics import Miss, ledger
from autolayout.engine.store.access import Store, open_store
from autolayout.engine.store.usage import Usage, usage_in
from autolayout.engine.tuning.turn import in_turn
from autolayout.errors import PlanMissError, UnfitPlanError, UnknownNameError, warn_once
from autolayout.hardware import devices, load
from autolayout.hardware.forks import guard_forks
from autolayout.settings import EFFORTS, Settings
from autolayout.support.interrupts import unwind
from autolayout.support.lazy import lazy
from autolayout.support.tables import BoundedTable, forget_bindings
from autolayout.torch_api.cover import pausing
from autolayout.torch_api.lookup import lacking
from autolayout.torch_api.modes import deterministic_mode
from autolayout.torch_api.profiling import logger, named_range
from autolayout.torch_api.state import keeper_of_state

Bound = TypeVar("Bound")

_LOCK_WAIT_SECONDS = 2.0
_FIRST_LOOK_SECONDS = 0.03  # In the mode "lazy": no tuning is cheaper than this.
_spec_table: Callable[[], BoundedTable[Any]] = functools.partial(BoundedTable, 20_000)


@dataclass(frozen=True)
class Resolution(Generic[Bound]):
    """How to make a call, and why."""

    bound: Bound
    spec: ArgumentSpec
    source: Source
    decision: Decision
    uses: int | None = None  # After this many calls the signature must resolve again.
    count: Count | None = None  # While the mode "lazy" waits for its time to add up.

    def report(self) -> Report:
        return Report.of(self.spec, self.source, self.decision)


@dataclass
class _Memory:
    """What this process knows of one store."""

    plans: BoundedTable[Plan] = field(default_factory=_spec_table)
    tuned: dict[Hashable, list[ArgumentSpec]] = field(default_factory=lambda: defaultdict(list))
    retuned: set[ArgumentSpec] = field(default_factory=set)
    foreign: set[ArgumentSpec] = field(default_factory=set)  # Their stored plans must stay.
    # For `frozen` and `strict`: plans of a close machine, by the spec that they stand in for.
    borrowed: BoundedTable[Plan] = field(default_factory=_spec_table)
    neighbours: BoundedTable[Plan | None] = field(default_factory=_spec_table)  # By a spec's key.
    waited_for: BoundedTable[bool] = field(default_factory=_spec_table)
    histories: BoundedTable[History] = field(default_factory=_spec_table)


_memories: dict[Hashable, _Memory] = defaultdict(_Memory)


def resolve(call: Call[Bound, Any], settings: Settings) -> Resolution[Bound]:
    """Find, load or tune the plan of a call, as the mode says, and bind it."""
    guard_forks()
    if settings.mode == "off":
        decision = Decision(call.default(), 'the mode is "off"')
        return Resolution(call.bind(decision.choice), call.spec, Source.UNTUNED, decision)
    try:
        return _Lookup(call, settings).resolve()
    except BaseException as error:
        unwind(error)
        raise


def history_of(spec: ArgumentSpec, settings: Settings) -> History:
    """What this process has done about a provisional plan or binding."""
    histories = _memories[settings.cache_dir, settings.plans].histories
    return histories.get(spec) or histories.remember(spec, History())


def replace_plan(spec: ArgumentSpec, settings: Settings, decision: Decision) -> None:
    """Put `decision` in place of a plan that proved wrong as it ran."""
    memory = _memories[settings.cache_dir, settings.plans]
    effort = known.effort if (known := memory.plans.get(spec)) else settings.effort
    plan = Plan(spec, effort, decision.under(Condition(Passing.GUARD, "a guard dropped its plan")))
    memory.plans.remember(spec, plan)
    memory.neighbours.pop(spec.key, None)
    ledger.note(spec, decision)
    if settings.stores and spec not in memory.foreign:
        open_store(settings).put(plan)
    logger.info("%s: plan replaced by %s: %s", spec.name, decision.choice.strategy, decision.why)


def forget_tuning_counts() -> None:
    """Start the caps on tunings afresh, for a caller that lists its specs on purpose."""
    for memory in list(_memories.values()):
        memory.tuned.clear()


class _Lookup(Generic[Bound]):
    def __init__(self, call: Call[Bound, Any], settings: Settings) -> None:
        self.call = call
        self.spec = call.spec
        self.settings = settings
        self.memory = _memories[settings.cache_dir, settings.plans]
        self.may_tune = settings.stores
        self.effort = settings.effort
        self._reconsidered: Decision | None = None  # A provisional one that is due.

    @property
    def store(self) -> Store:
        return open_store(self.settings)

    @property
    def history(self) -> History:
        return history_of(self.spec, self.settings)

    @property
    def tuned_here(self) -> list[ArgumentSpec]:
        spec = self.spec
        return self.memory.tuned[spec.kind, spec.target, spec.source]

    def resolve(self) -> Resolution[Bound]:
        misses.note_source(self.spec)
        if found := self._planned():
            return found
        if not self.may_tune:
            return self._frozen()
        deterministic = "deterministic mode is on" if deterministic_mode() else None
        if obstacle := deterministic or self.call.timing_obstacle():
            return self._without_tuning(obstacle, lasting=bool(deterministic))
        if len(self.tuned_here) >= self.call.max_tunings and self.spec not in self.tuned_here:
            return self._without_tuning(
                misses.capped(self.spec, self.tuned_here, self.settings.cache_dir)
            )
        if self.settings.mode == "lazy" and not self._is_due():
            return self._counting(self._without_tuning(Cause.NOT_DUE))
        # One wait per spec: a long tuning elsewhere must not slow down every call here.
        wait = 0.0 if self.spec in self.memory.waited_for else _LOCK_WAIT_SECONDS

        def tune() -> Resolution[Bound] | None:
            local = self.store.local
            return local.while_locked(self.spec, wait, lambda: self._planned() or self._tune())

        if found := in_turn(self.spec, wait, tune):
            return found
        self.memory.waited_for.remember(self.spec, True)
        pass_on([BUSY_MACHINE])
        return self._planned() or self._without_tuning(Cause.BUSY, lasting=False)

    @property
    def usage(self) -> Usage:
        database = self.store.local.database
        return usage_in(database.folder if database else None)

    def _is_due(self) -> bool:
        """Whether to tune now. If compiling is far dearer than the rest, that goes first alone."""
        account = self.usage.account(self.spec.key)
        if account.seconds < _FIRST_LOOK_SECONDS:
            return False
        each = account.seconds / max(account.calls, 1)
        whole = self.call.tuning_seconds(self.effort, each, self._neighbours())
        if self.usage.covers(self.spec.key, whole):
            return True
        quick = self.call.tuning_seconds("quick", each, self._neighbours())
        if 5 * quick > whole or self._planned(any_effort=True):
            return False
        self.effort = "quick"
        return self.usage.covers(self.spec.key, quick)

    def _counting(self, found: Resolution[Bound]) -> Resolution[Bound]:
        """Look again when the spec's time has grown by a quarter."""
        usage, key = self.usage, self.spec.key
        look_at = max(1.25 * usage.account(key).seconds, _FIRST_LOOK_SECONDS)
        return replace(found, count=lambda seconds: usage.count(key, seconds) > look_at)

    def _neighbours(self) -> Nearby:
        """Those who ask to tune again, or at full effort, get a whole search."""

        @functools.cache
        def still_holds(condition: Condition) -> bool:
            if condition.kind is Passing.COMPILER:
                return not self.call.is_gone(condition)
            return condition.kind is Passing.BUSY and load.is_busy()

        def plan_of(spec: ArgumentSpec) -> Plan | None:
            known = self.memory.neighbours
            plan = known.get(spec.key) or known.remember(spec.key, self.store.get(spec))
            if plan is None or EFFORTS.index(plan.effort) < EFFORTS.index(self.effort):
                return None
            conditions = plan.decision.conditions
            if not all(map(still_holds, conditions)):
                return None  # A search would do better.
            pass_on(conditions)
            return plan

        was_searched = self._reconsidered and self._reconsidered.cause is not Cause.ADOPTED
        is_thorough = self.settings.mode == "retune" or self.effort == "full" or was_searched
        return Nearby(self.spec, [] if is_thorough else self._specs_like, plan_of)

    @lazy
    def _specs_like(self) -> list[ArgumentSpec]:
        return self.store.specs_like(self.spec)

    def _planned(self, any_effort: bool = False) -> Resolution[Bound] | None:
        """The plan of this spec, from memory or else from the store."""
        known = self.memory.plans.get(self.spec)
        if known is not None and (any_effort or self._suffices(known)):
            return self._bind(known)
        for stored in self.store.of_this_machine(self.spec):
            if (any_effort or self._suffices(stored)) and (found := self._load(stored)):
                return found
        return None

    def _suffices(self, plan: Plan) -> bool:
        if not self.may_tune:
            return True
        if self.settings.mode == "retune" and self.spec not in self.memory.retuned:
            return False
        if EFFORTS.index(plan.effort) < EFFORTS.index(self.settings.effort):
            return False
        decision = plan.decision
        if decision.conditions and self.history.is_due(plan, self.call.is_gone):
            self._reconsidered = decision
            return False
        return True

    def _resolution(self, bound: Bound, source: Source, decision: Decision) -> Resolution[Bound]:
        ledger.note(self.spec, decision)
        pass_on(decision.conditions)
        uses = self.history.uses(decision) if decision.conditions and self.may_tune else None
        return Resolution(bound, self.spec, source, decision, uses=uses)

    def _load(self, plan: Plan) -> Resolution[Bound] | None:
        found = self._bind(plan)
        if found is not None:
            own = plan.spec == self.spec
            (self.memory.plans if own else self.memory.borrowed).remember(self.spec, plan)
            ledger.planned(self.spec, Source.CACHE, self.call.is_inner)
            logger.info("%s: %s, from the cache", self.spec.name, found.decision.choice.strategy)
        return found

    def _bind(self, plan: Plan) -> Resolution[Bound] | None:
        decision = plan.decision
        if self.call.compiles(decision.choice) and not self.call.may_compile:
            decision = self._uncompiled(decision, 'the effort is "quick"')
        while True:
            try:
                return self._resolution(self.call.bind(decision.choice), Source.CACHE, decision)
            except UnfitPlanError as error:
                message = f"the stored plan of {self.spec.name} cannot be used: {error}"
                if not self._understands(plan):
                    self.memory.foreign.add(self.spec)
                    message += ". It is kept for the release that wrote it"
                has_fallback = self.call.compiles(decision.choice)
                if has_fallback:
                    decision = self._uncompiled(decision, str(error))
                    pass_on([Condition(Passing.COMPILER, "a compiled plan could not be used")])
                    message += f". Its fall-back, {decision.choice.strategy}, runs instead"
                if not lacking:  # Else the user has been told the likely cause.
                    warn_once(("unfit", self.spec.target, str(error)), message)
                if not has_fallback:
                    runs_plain = lacking and not self.may_tune  # In "strict" too: it has a plan.
                    return self._untuned(message, lasting=True) if runs_plain else None

    def _uncompiled(self, decision: Decision, why: str) -> Decision:
        fallback = decision.fallback
        choice = NATIVE if fallback is None or self.call.compiles(fallback) else fallback
        reason = f"the best uncompiled candidate, since {why}"
        return replace(decision, choice=choice, reason=reason, cause=None)

    def _frozen(self) -> Resolution[Bound]:
        if (borrowed := self.memory.borrowed.get(self.spec)) and (found := self._bind(borrowed)):
            return found
        plans = self.store.from_other_machines(self.spec)
        if (released := self.spec.as_first_released()) != self.spec:
            plans += self.store.of_this_machine(released) + self.store.from_other_machines(released)
        for plan in plans:
            is_close = plan.spec.machine.is_close_to(self.spec.machine)
            if is_close and (found := self._load(self._adapted(plan))):
                return found
        reason = f'no plan is stored, and the mode is "{self.settings.mode}"'
        if self.settings.mode == "strict":
            miss = self._miss(reason)
            ledger.missed(miss, self.call.is_inner)
            raise PlanMissError(misses.describe(miss))
        if ledger.is_new_miss(self.spec):
            self._warn_if_stale("runs untuned")
        return self._untuned(reason, lasting=True)

    def _adapted(self, plan: Plan) -> Plan:
        if plan.spec.machine.capability != self.spec.machine.capability:
            with contextlib.suppress(UnfitPlanError):  # Binding it says what is wrong.
                choice = self.call.adapted(plan.decision.choice)
                return replace(plan, decision=replace(plan.decision, choice=choice))
        return plan

    def _without_tuning(self, reason: str | Cause, lasting: bool = True) -> Resolution[Bound]:
        return self._planned(any_effort=True) or self._untuned(reason, lasting)

    def _untuned(self, reason: str | Cause, lasting: bool) -> Resolution[Bound]:
        cause = reason if isinstance(reason, Cause) else None
        decision = Decision(self.call.default(), reason, cause=cause)
        if ledger.is_new_miss(self.spec):
            ledger.missed(self._miss(reason), self.call.is_inner)
            logger.info("%s: %s, untuned: %s", self.spec.name, decision.choice.strategy, reason)
        uses = None if lasting else 1
        return Resolution(
            self.call.bind(decision.choice), self.spec, Source.UNTUNED, decision, uses
        )

    def _miss(self, reason: str | Cause) -> Miss:
        differences = map(
            self.spec.differences, [] if reason is Cause.NOT_DUE else self._specs_like
        )
        return Miss(self.spec.name, str(reason), min(differences, key=len, default={}), self.spec)

    def _warn_if_stale(self, outcome: str) -> None:
        if self.spec not in self.memory.plans and self.settings.mode != "retune":
            misses.warn_if_stale(self.spec, self._specs_like, self.settings.cache_dir, outcome)

    def _hints(self) -> list[Choice]:
        """Another machine's winner and its fall-back."""
        if self.settings.mode == "retune":
            return []
        for plan in self.store.from_other_machines(self.spec):
            decision = plan.decision
            if not decision.conditions and self._understands(plan) and self._suffices(plan):
                hints = list(filter(None, (decision.choice, decision.fallback)))
                return hints if self.call.may_compile else hints[-1:]
        return []

    def _understands(self, plan: Plan) -> bool:
        for choice in filter(None, (plan.decision.choice, plan.decision.fallback)):
            try:
                self.call.read(choice)
            except UnfitPlanError as error:
                if isinstance(error, UnknownNameError):
                    return False
        return True

    def _tune(self) -> Resolution[Bound]:
        self._warn_if_stale("is tuned again")
        start = devices.clock()
        decision = self._decide()
        is_repeat = self.memory.histories.get(self.spec, History()).decisions > 0
        source = Source.CACHE if _confirms(decision, self._reconsidered) else Source.TUNED
        if decision.conditions:
            decision = self.history.record(decision)
        bound = self.call.bind(decision.choice)
        is_planned = self.spec in self.memory.plans or self.spec in self.memory.borrowed
        if is_planned or not ledger.is_new_miss(self.spec):
            forget_bindings()  # Other signatures may be bound to what this plan replaces.
        if not is_repeat:
            ledger.planned(self.spec, source, self.call.is_inner)
        self._keep(Plan(self.spec, self.effort, decision))
        logger.info("%s: %s, tuned: %s", self.spec.name, decision.choice.strategy, decision.why)
        found = self._resolution(bound, source, decision)
        is_final = self.effort == self.settings.effort
        if self.settings.mode == "lazy":
            self.usage.settle(self.spec.key, devices.clock() - start, decision.gain(), is_final)
        return found if is_final else self._counting(found)

    def _decide(self) -> Decision:
        hints = self._hints()
        start, restore_state = devices.clock(), keeper_of_state()
        before = ledger.tuning_seconds  # Nested tunings add their time too.
        try:
            with named_range("tune"):
                return inheriting(
                    lambda: pausing(self.call.tune, self.effort, hints, self._neighbours())
                )
        except BaseException as error:
            unwind(error)
            restore_state()
            raise
        finally:
            ledger.tuning_seconds = before + devices.clock() - start

    def _keep(self, plan: Plan) -> None:
        """Store first: an interrupt in between then costs a look-up, and not the plan."""
        if all(map(self._understands, self.store.replaced_by_put(self.spec))):
            self.store.put(plan)
        else:
            self.memory.foreign.add(self.spec)
        is_free = plan.decision.cause is Cause.ADOPTED and plan.decision.choice.strategy == GRAPH
        if self.spec not in self.tuned_here and not is_free:
            self.tuned_here.append(self.spec)
        if self.settings.mode == "retune":
            self.memory.retuned.add(self.spec)
        self.memory.neighbours.remember(self.spec.key, plan)
        self.memory.plans.remember(self.spec, plan)


def _confirms(new: Decision, old: Decision | None) -> bool:
    """Watching a function change its state once more only confirms its plan."""
    if old is None or not (new.cause is old.cause is Cause.LEFT_ALONE):
        return False
    return all(Passing.STATE in [x.kind for x in each.conditions] for each in (new, old))
