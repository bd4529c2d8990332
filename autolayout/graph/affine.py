"""The BatchNorm that a layer of a graph has absorbed."""

from dataclasses import dataclass

from autolayout.graph.nodes import Node


@dataclass(frozen=True)
class Affine:
    """It stands in the place of a layer's bias. Its inputs are that bias, a scale and a shift.

    The layer applies them to its sums. Folded into the weight, a small scale could make that
    subnormal, which is slow, or round it to zero.
    """


def affine(bias: Node | None, scale: Node, shift: Node) -> Node:
    return Node(shift.name, Affine(), [bias, scale, shift], shift.form)


def vectors_of(bias: Node | None) -> list[Node | None]:
    """The bias, the scale and the shift, given what a layer has in the place of its bias."""
    return bias.inputs if bias and type(bias.op) is Affine else [bias, None, None]
