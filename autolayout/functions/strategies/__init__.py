"""The strategies of `dispatch`."""

from autolayout.engine.plan import Decision
from autolayout.functions.callee import Callee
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

_LATER = (operators.NAME, graph.NAME)

NATIVE_STRATEGY = Strategy(
    "native", lambda described, _: (), lambda described, _: Route(described.callee.function)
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


def strategies_of(callee: Callee) -> dict[str, Strategy]:
    """Those that may make a function's calls: the user's own, then ours that the options allow."""
    found = {name: own.strategy(name, code) for name, code in callee.implementations.items()}
    for name, strategy in STRATEGIES.items():
        if callee.options.allows(name) or strategy is NATIVE_STRATEGY:
            found.setdefault(name, strategy)
    return found


def untried(callee: Callee, decision: Decision) -> list[str]:
    """The strategies that came after the first release, and of which a decision says nothing."""
    known = {decision.choice.strategy, *(trial.strategy for trial in decision.trials)}
    return [name for name in _LATER if callee.options.allows(name) and name not in known]
