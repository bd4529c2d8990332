"""Reads Python's arithmetic on the floats that a capture has left open."""

from typing import Any

import torch
from torch import fx

from autolayout.engine.spec.containers import tensors_in
from autolayout.graph import nodes
from autolayout.graph.nodes import Graph, Node
from autolayout.graph.sizes import Form, Open
from autolayout.torch_api.dynamo import example_of, number_text


class Floats:
    def __init__(self, captured: fx.Graph, graph: Graph) -> None:
        self._graph = graph
        self._positions: dict[str, int] = {}
        dtypes = {x.dtype for node in captured.nodes for x in tensors_in(example_of(node))}
        is_narrow = not dtypes.isdisjoint((torch.float32, torch.complex64))
        self._largest = torch.finfo(torch.float32 if is_narrow else torch.float64).max

    def given(self, node: fx.Node, position: int) -> Node:
        self._positions[f"f{position}"] = position
        return self._node(node, f"f{position}")

    def computed(self, node: fx.Node, args: Any) -> Node:
        texts = [
            x.op.text if type(x) is Node else f"({x.text})" if type(x) is Open else number_text(x)
            for x in args
        ]
        return self._node(node, number_text(node.target, *texts))

    def _node(self, node: fx.Node, text: str) -> Node:
        known = self._positions | self._graph.symbols
        places = tuple([(x, known[x]) for x in sorted(Open(text, float).symbols) if x in known])
        op = nodes.Number(text, places, self._largest)
        return Node(node.name, op, [], Form((), (), torch.float64))


def narrowed(value: Any) -> Any:
    """A float as a chain reads it."""
    if type(value) is not Node or type(value.op) is not nodes.Number:
        return value
    return Node(value.name, value.op, [], Form((), (), torch.float32))
