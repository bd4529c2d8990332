"""The strategies of `dispatch`."""

from autolayout.engine.plan import Decision
from autolayout.functions.callee import Callee
from autolayout.functions.options import Function
from autolayout.functions.runtime.guard import Route
from autolayout.functions.strategies import compiled, copying, graph, operators
from autolayout.functions.strategies.strategy import Proposal, Strategy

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
        copying.strategy("contiguous", copying.contiguous),
        copying.strategy("channels_last", copying.channels_last),
        copying.strategy("reordered", copying.reordered, shows_orders=True),
        Strategy(compiled.NAME, compiled.propose, compiled.bind, compiles=True),
    )
}


def strategies_of(callee: Callee) -> dict[str, Strategy]:
    """Those that may make a function's calls: the user's own, then ours that the options allow."""
    found = {name: _own(name, code) for name, code in callee.implementations.items()}
    for name, strategy in STRATEGIES.items():
        if callee.options.allows(name) or strategy is NATIVE_STRATEGY:
            found.setdefault(name, strategy)
    return found


def _own(name: str, function: Function) -> Strategy:
    return Strategy(name, lambda *_: [Proposal(name)], lambda *_: Route(function), is_own=True)


def untried(callee: Callee, decision: Decision) -> list[str]:
    """The strategies that came after the first release, and of which a decision says nothing."""
    known = {decision.choice.strategy, *(trial.strategy for trial in decision.trials)}
    return [name for name in _LATER if callee.options.allows(name) and name not in known]
