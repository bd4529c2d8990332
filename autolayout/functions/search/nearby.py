"""What the plans of a function's other buckets say: who keeps losing, and who is likely to win."""

from collections.abc import Iterable, Sequence

from autolayout.engine.neighbours import NEAR, Neighbour
from autolayout.engine.plan import Choice, Skip, Status
from autolayout.engine.recipes import parse_recipe
from autolayout.errors import UnfitPlanError
from autolayout.functions.recipe import Recipe, needs_reordering
from autolayout.functions.strategies.strategy import Strategy

_LOSSES = 3
_FAR, _LONG_SECONDS = 6, 1e-3  # The reach, in buckets, of a call in which overheads do not count.


def _growth(neighbour: Neighbour) -> int:
    """How many times our tensors are double the neighbour's."""
    return max(map(sum, neighbour.steps))


def keeps_losing(strategy: Strategy, nearby: Sequence[Neighbour]) -> bool:
    """Whether it has never won, and has lost three times. For compiling, once will do."""
    losses = 0
    for neighbour in nearby:
        trials = neighbour.plan.decision.trials
        own = [trial for trial in trials if trial.strategy == strategy.name]
        if any(trial.status is Status.WON for trial in own):
            return False
        plain = next((trial.seconds for trial in trials if trial.strategy == "native"), None)
        reach = _FAR if (plain or 0) >= _LONG_SECONDS else NEAR
        if strategy.is_own or _growth(neighbour) <= reach:
            losses += any(not isinstance(trial.reason, Skip) for trial in own)
    return losses >= (1 if strategy.compiles else _LOSSES)


def likely_winners(nearby: Sequence[Neighbour]) -> list[Choice]:
    """The winner of a search in a near bucket, unless it is the plain call; and its fall-back."""
    for neighbour in nearby:
        decision = neighbour.plan.decision
        if neighbour.was_searched and neighbour.is_near:
            has_gained = decision.gain() > 1
            return [x for x in (decision.choice, decision.fallback) if x is not None and has_gained]
    return []


def tuning_winner(nearby: Iterable[Neighbour]) -> str:
    """`graph` or `operators`, if it won the nearest search. Both tune themselves for new sizes."""
    for neighbour in nearby:
        decision = neighbour.plan.decision
        if neighbour.was_searched and any(trial.seconds for trial in decision.trials):
            is_ours = decision.choice.strategy in ("graph", "operators") and decision.gain() > 1
            is_likely = neighbour.is_near or decision.choice.strategy == "graph"
            return decision.choice.strategy if is_ours and is_likely else ""
    return ""


def kept_strides(choice: Choice) -> bool:
    """Whether a run showed that its results have the plain call's order as they come."""
    try:
        outputs = parse_recipe(Recipe, choice).outputs
    except UnfitPlanError:
        return False
    return outputs is not None and not needs_reordering(outputs)
