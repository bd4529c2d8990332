"""The function as it is, with each long operator inside it on a plan of its own."""

from autolayout.functions.callee import CallSpec
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.guard import Route
from autolayout.functions.strategies.strategy import Evidence, Proposal
from autolayout.torch_api.cover import Cover, cover_of
from autolayout.torch_api.features import OPERATORS

NAME = "operators"
NOTHING_TO_TUNE = "it calls no operator that is long enough to tune"


def cover_for(described: CallSpec, is_asked_for: bool = False) -> Cover:
    """A share of the free memory moves from call to call, so the room is rounded down."""
    from autolayout.targets import weights

    room = None
    if described.allowed is not None:
        room = 1 << max(described.allowed - (described.plain_need or 0), 1).bit_length() - 1
    cover = cover_of(True, is_asked_for or described.callee.options.names(NAME), room)
    for module in described.arguments.modules:
        weights.announce(module.parameters())
    return cover


def propose(described: CallSpec, evidence: Evidence) -> list[Proposal]:
    has_work = evidence.findings.has_long_operators or described.callee.options.names(NAME)
    has_work &= described.plain_fits()
    return [Proposal(NAME, refusal=None if has_work else NOTHING_TO_TUNE)]


def bind(described: CallSpec, recipe: Recipe) -> Route:
    from autolayout.operators.interception import covered  # Other plans need no table.

    OPERATORS.require()
    return Route(covered(described.callee.function, cover_for(described)))
