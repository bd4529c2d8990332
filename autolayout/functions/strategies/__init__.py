"""The strategies of `dispatch`."""

from autolayout.functions.runtime.guard import Route
from autolayout.functions.strategies import (
    channels_last,
    compiled,
    contiguous,
    graph,
    operators,
    own,
    reordered,
)
from autolayout.functions.strategies.copying import copying
from autolayout.functions.strategies.strategy import Strategy
from autolayout.functions.target import Target
from autolayout.plan import Decision

_LATER = (operators.NAME, graph.NAME)

NATIVE_STRATEGY = Strategy(
    "native", lambda described, _: (), lambda described, _: Route(described.target.function)
)

# The likeliest to win come first, since the budget may not last for all.
STRATEGIES = {
    strategy.name: strategy
    for strategy in (
        NATIVE_STRATEGY,
        Strategy(graph.NAME, graph.propose, graph.bind, tunes=True),
        Strategy(operators.NAME, operators.propose, operators.bind, tunes=True),
        copying("contiguous", contiguous.orders),
        copying("channels_last", channels_last.orders),
        copying("reordered", reordered.orders, shows_orders=True),
        Strategy("compiled", compiled.propose, compiled.bind, True, compiled.for_other_sizes),
    )
}


def strategies_of(target: Target) -> dict[str, Strategy]:
    """Those that may make a function's calls: the user's own, then ours that the options allow."""
    found = {name: own.strategy(name, code) for name, code in target.implementations.items()}
    for name, strategy in STRATEGIES.items():
        if target.options.allows(name) or strategy is NATIVE_STRATEGY:
            found.setdefault(name, strategy)
    return found


def untried(target: Target, decision: Decision) -> list[str]:
    """The strategies that came after the first release, and of which a decision says nothing."""
    known = {decision.choice.strategy, *(trial.strategy for trial in decision.trials)}
    return [name for name in _LATER if target.options.allows(name) and name not in known]
