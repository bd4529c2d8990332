"""Chooses for all convolutions at once between the channels last and the captured layout.

Each node takes one of the two sides. A convolution has a time on each, an edge between the sides
costs a copy, and whatever torch runs is on the captured side. The cheapest choice is a minimum cut.
"""

import math
from collections.abc import Callable

import networkx

from autolayout.graph import nodes
from autolayout.graph.nodes import Graph, Node

_LAST, _CAPTURED = "channels last", "captured"
_FOLLOWERS = (nodes.Chain, nodes.Pool, nodes.Bilinear, nodes.Join, nodes.Pad, nodes.GroupNorm)


def on_captured_side(
    graph: Graph, times: dict[Node, tuple[float, float]], copy_seconds: Callable[[Node], float]
) -> set[Node]:
    """`times` has each convolution's with the channels last, and as it was captured."""
    if not times:
        return set()
    network = networkx.DiGraph()
    network.add_nodes_from((_LAST, _CAPTURED))

    def side(node: Node | None) -> Node | str | None:
        """None for one that reads any layout, and whose own is of another kind."""
        if node in times or (node and type(node.op) in _FOLLOWERS):
            return node
        if node is None or type(node.op) is nodes.Input:
            return _CAPTURED
        if type(node.op) is nodes.Opaque:
            return node if node.op.layout == "any" else _CAPTURED
        return None

    def charge(start: Node | str, end: Node | str, seconds: float) -> None:
        before = network.get_edge_data(start, end, {"capacity": 0})["capacity"]
        network.add_edge(start, end, capacity=before + math.ceil(1e9 * seconds))

    for node, (last, captured) in times.items():
        charge(_LAST, node, captured)
        charge(node, _CAPTURED, last)
    for node, users in graph.users().items():
        for ends in [(side(node), side(user)) for user in users if node.constant is None]:
            if ends[0] is not None and ends[1] is not None and ends[0] is not ends[1]:
                charge(ends[0], ends[1], copy_seconds(node))
                charge(ends[1], ends[0], copy_seconds(node))
    return times.keys() & networkx.minimum_cut(network, _LAST, _CAPTURED)[1][1]
