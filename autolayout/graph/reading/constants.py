"""Values that follow from weights alone."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from autolayout.graph.nodes import Constant, Node


def weight(node: Node) -> Constant:
    return Constant(node.name, (node,), lambda values: values[node])


def combined(key: Hashable, function: Callable[..., Tensor], parts: Sequence[Any]) -> Constant:
    """A function of nodes that are constant, or None. The first one's weight keeps the copy."""
    constants = [part and part.constant for part in parts]
    sources = dict.fromkeys(x for each in constants if each for x in each.sources)

    def evaluate(values: dict[Node, Tensor]) -> Tensor:
        return function(*[each and each.evaluate(values) for each in constants])

    return Constant((key, *[each and each.key for each in constants]), tuple(sources), evaluate)
