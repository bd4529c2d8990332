"""What the plans of a function's other buckets say: who keeps losing, and who is likely to win."""

import re
from collections.abc import Sequence

from autolayout.engine.neighbours import ANY_DISTANCE, FAR, NEAR, Nearby, Neighbour
from autolayout.engine.plan import Choice, Decision, Skip, Status
from autolayout.engine.recipes import parse_recipe
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.errors import UnfitPlanError
from autolayout.functions.recipe import Recipe, needs_reordering
from autolayout.functions.strategies import graph
from autolayout.functions.strategies.strategy import Strategy

_INTEGER = re.compile(r"(int up to )?-?\d+")
_LOSSES = 3
_LONG_SECONDS = 1e-3  # In such a call overheads do not count, so its losses reach far.


def _growth(neighbour: Neighbour) -> int:
    """How many times our tensors are double the neighbour's."""
    return max(map(sum, neighbour.steps))


def keeps_losing(strategy: Strategy, nearby: Sequence[Neighbour]) -> bool:
    """Whether it has never won, and has lost three times. For compiling, once will do."""
    losses = 0
    for neighbour in nearby:
        own = [trial for trial in neighbour.decision.trials if trial.strategy == strategy.name]
        if any(trial.status is Status.WON for trial in own):
            return False
        plain = neighbour.decision.plain_trial()
        reach = FAR if plain and (plain.seconds or 0) >= _LONG_SECONDS else NEAR
        if strategy.is_own or _growth(neighbour) <= reach:
            losses += any(not isinstance(trial.reason, Skip) for trial in own)
    return losses >= (1 if strategy.compiles else _LOSSES)


def winners_of(decision: Decision | None) -> list[Choice]:
    """A neighbour's winner and its fall-back, if that was faster than the plain call."""
    if decision is None or decision.gain() <= 1:
        return []
    return list(filter(None, (decision.choice, decision.fallback)))


def likely_winners(nearby: Nearby) -> list[Choice]:
    """Those of a near bucket or, from any other, `graph`, whose gain hardly depends on sizes."""
    if guide := nearby.guide():
        return winners_of(guide)
    return [x for x in winners_of(nearby.guide(ANY_DISTANCE)) if x.strategy == graph.NAME]


def is_unguarded_graph(choice: Choice) -> bool:
    """Whether it is `graph`, with results that had the plain call's strides as they came."""
    try:
        outputs = parse_recipe(Recipe, choice).outputs
    except UnfitPlanError:
        return False
    return choice.strategy == graph.NAME and not needs_reordering(outputs)


def without_integers(spec: ArgumentSpec) -> tuple[object, ...]:
    """The fields of a spec, apart from the values of its integers."""
    return spec.machine, *(
        name if name.endswith(".value") and _INTEGER.fullmatch(value) else (name, value)
        for name, value in spec.fields
    )
