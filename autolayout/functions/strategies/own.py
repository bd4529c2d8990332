"""The user's own implementations of a function."""

from autolayout.functions.options import Function
from autolayout.functions.runtime.guard import Route
from autolayout.functions.strategies.strategy import Proposal, Strategy


def strategy(name: str, function: Function) -> Strategy:
    return Strategy(name, lambda *_: [Proposal(name)], lambda *_: Route(function), is_own=True)
