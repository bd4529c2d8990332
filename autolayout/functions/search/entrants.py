"""Which candidates enter the race of a call, and in which order."""

from dataclasses import dataclass

from torch import Tensor

from autolayout.errors import UnfitPlanError
from autolayout.functions.effects import footprint
from autolayout.functions.effects.facts import study_of
from autolayout.functions.effects.probe import Findings
from autolayout.functions.invocation import Invocation
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.copies import Order
from autolayout.functions.runtime.guard import copy_objection, copy_steps
from autolayout.functions.search.candidates import Contest
from autolayout.functions.search.draft import Contender, label
from autolayout.functions.strategies import LAYOUT_STRATEGIES, compiled
from autolayout.functions.target import Described, Target
from autolayout.plan import Choice, Condition
from autolayout.tuning.budget import Budget
from autolayout.tuning.noise import span
from autolayout.units import format_bytes

# No copy is faster than this on the host, with its guard; a shorter call cannot gain from one.
_COPY_SECONDS = 1.5e-5
_COPY_BYTES_PER_SECOND = {"cpu": 3e10}
_FASTEST_DEVICE_BYTES_PER_SECOND = 3e12
_MAX_INFLATION = 4
_SMALL_BYTES = 1 << 20
_ENTRY_SHARE = 0.6  # Of the budget. The rest is for telling the close ones apart.


@dataclass
class Room:
    """Under a memory limit: the plain call's working memory, and what a trial may use."""

    plain: int
    allowed: int
    lacking: int = 0  # The most bytes by which a candidate was too large.


@dataclass
class Entrants:
    target: Target
    call: Invocation
    described: Described
    contest: Contest
    findings: Findings
    budget: Budget
    effort: str
    needs_grad: bool
    room: Room | None

    def __post_init__(self) -> None:
        self._tensors = self.described.arguments.tensors
        self._study = study_of(self.target, self.call, self.described)
        self._tried: list[dict[str, Order]] = []
        # Where the plain call may not win, a candidate need not be able to beat it.
        self._forced = not self.target.options.allows("native")

    def race_all(self) -> None:
        race, options = self.contest.race, self.target.options
        for name in options.implementations:
            self._implementation(name)
        for strategy in filter(options.allows, LAYOUT_STRATEGIES):
            self._layout_strategy(strategy)
        race.run(seconds=self.budget.left() / 2, rounds=3)
        self._combine_leaders()
        if options.allows("compiled"):
            self._compiled(hinted=False)
        race.run(seconds=self.budget.left() / 2, rounds=3)

    def race_hint(self, hint: Choice) -> None:
        """Race another machine's winner against the plain call."""
        strategy, options = hint.strategy, self.target.options
        if strategy in options.implementations:
            self._implementation(strategy)
        elif strategy == "compiled" and options.allows(strategy):
            self._compiled(hinted=True)
        elif strategy in LAYOUT_STRATEGIES and options.allows(strategy):
            try:
                if not self.findings.layout_matters:
                    self._copies(strategy, Recipe.read(hint.recipe).copies, promising=True)
            except UnfitPlanError as error:
                self.contest.race.exclude(strategy, strategy, str(error), "rejected")

    def _implementation(self, name: str) -> None:
        function = self.target.implementations[name]
        need = self.room and footprint.predict(function, self.call)
        if reason := self._over_limit(need or 0):
            self.contest.race.exclude(name, name, reason)
        else:
            self.contest.enter_implementation(Contender(name, name, function))

    def _layout_strategy(self, strategy: str) -> None:
        race = self.contest.race
        if self.findings.layout_matters:
            race.exclude(strategy, strategy, self.findings.layout_matters)
            return
        tensors = {name: t for name, t in self._tensors.items() if t.numel() > 1}
        inflated = [n for n, t in tensors.items() if _inflates(t) and not self._forced]
        proposals = list(LAYOUT_STRATEGIES[strategy](tensors))
        if not proposals:
            race.exclude(strategy, strategy, "no argument would be copied")
        for copies in proposals:
            if copies in self._tried:
                continue
            if big := next((name for name in copies if name in inflated), None):
                self._tried.append(copies)
                reason = f"a copy would inflate {big} to {format_bytes(tensors[big].nbytes)}"
                race.exclude(label(strategy, copies), strategy, reason)
            else:
                self._copies(strategy, copies)

    def _copies(self, strategy: str, copies: dict[str, Order], promising: bool = False) -> None:
        steps = copy_steps(self.call, self._tensors, copies)
        self._tried.append(copies)
        name = label(strategy, copies)
        nbytes = sum(self._tensors[argument].nbytes for argument in copies)
        target, draws_for = self.target, None
        if self.findings.draws:
            draws_for = self._study.values.digest(target.in_order(self.call))
        objection = copy_objection(target, self._study, steps, self.findings.branches, draws_for)
        reason = objection(self.call)
        reason = reason or self._over_limit(nbytes + (self.room.plain if self.room else 0))
        if not promising and (not self._forced or len(self.contest.race.standings()) > 1):
            reason = reason or self._hopeless(nbytes)
        if reason:
            self.contest.race.exclude(name, strategy, reason)
            return
        contender = Contender(
            name, strategy, target.function, copies, steps, objection=objection, draws_for=draws_for
        )
        if not draws_for or self.contest.draws_alike(contender):
            self.contest.enter(contender, check_later=True)

    def _hopeless(self, nbytes: int) -> str | None:
        if self.budget.spent() > self.budget.seconds * _ENTRY_SHARE:
            return "the tuning budget was spent"
        kind = self.described.device.type
        rate = _COPY_BYTES_PER_SECOND.get(kind, _FASTEST_DEVICE_BYTES_PER_SECOND)
        if not self._forced and _COPY_SECONDS + nbytes / rate > self.contest.race.best_seconds():
            return "the copy alone would take longer than the best call"
        return None

    def _combine_leaders(self) -> None:
        """Copies of different arguments that each gain may gain more together."""
        leaders = [contender for contender in self.contest.leaders() if contender.copies]
        merged: dict[str, Order] = {}
        for contender in leaders:
            merged = {**contender.copies, **merged}
        if merged and merged not in self._tried:
            strategies = {contender.strategy for contender in leaders}
            strategy = "reordered" if len(strategies) > 1 else strategies.pop()
            if self.target.options.allows(strategy):
                self._copies(strategy, merged, promising=self.budget.left() > 0)

    def _compiled(self, hinted: bool) -> None:
        target, race = self.target, self.contest.race
        reason = None
        if not target.options.names("compiled"):
            reason = compiled.unwanted(
                target, self.described, self.findings, self.effort, self.needs_grad
            )
            if reason is None and not hinted:
                reason = compiled.cannot_win(self.findings, self.effort, race.best_seconds())
        if reason is None and (reason := compiled.unavailable(target, self.described.device)):
            race.conditions.add(Condition("compiler", reason))
        reason = reason or self._over_limit(self.room.plain if self.room else 0)
        if reason:
            race.exclude("compiled", "compiled", reason)
            return
        static_for = compiled.checked_on(target, self.call, self.described)
        function = compiled.variant(target, self.described, static_for)
        objection = compiled.objection(target, self._study, function, static_for)
        # It must get a fair timing, however much of the budget the others took.
        self.budget.seconds = max(
            self.budget.seconds, self.budget.spent() + 6 * race.best_seconds()
        )
        self.contest.enter_compiled(
            Contender("compiled", "compiled", function, static_for=static_for, objection=objection)
        )

    def _over_limit(self, need: int) -> str | None:
        if self.room is None or need <= self.room.allowed:
            return None
        self.room.lacking = max(self.room.lacking, need - self.room.allowed)
        return f"its trial would need {format_bytes(need)}, which the memory limit does not leave"


def _inflates(tensor: Tensor) -> bool:
    return tensor.nbytes > _SMALL_BYTES and tensor.numel() > _MAX_INFLATION * span(tensor)
