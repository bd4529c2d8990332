"""Finds the runs of convolutions that gain from being computed in bands."""

import math
from collections.abc import Collection

import torch

from autolayout.graph.nodes import Graph, Node
from autolayout.graph.sizes import Open, Sizes
from autolayout.layers.convolution import Layer
from autolayout.targets.lookup import HOST

_LARGE = 1.5  # Times a band. A smaller value gains nothing.
# Each number of bands needs a template of its own, and only a long call repays tracing that.
_LARGE_FOR_TEMPLATES = 24


def band_floats() -> int:
    """What the threads' caches hold of a band."""
    return 2 * HOST.cached_floats() * torch.get_num_threads()


def writes_parts(method: str) -> bool:
    lowering = HOST.lowerings[Layer].get(method)
    return lowering is not None and lowering.writes_parts


def runs_of(graph: Graph, sizes: Sizes, able: Collection[Node]) -> dict[Node, list[Node]]:
    """The run of each layer that is in one. The largest values are the first to be kept cached."""
    members = [x for x in able if x.op.settings and not x.op.settings["transposed"] and x.form]
    users, is_member = graph.users() if members else {}, set(members).__contains__
    followers = {
        node: user
        for node in members
        if len(users[node]) == 1 and is_member(user := users[node][0]) and user is not None
        if [x is node for x in user.inputs] == [1, 0, 0, 0] and _may_join([node, user])
    }
    floats = {node: math.prod(sizes.rounded.values(node.shape)) for node in followers}
    has_open_sides = sizes.are_symbols and any(Open in map(type, x.shape[2:]) for x in followers)
    least = band_floats() * (_LARGE_FOR_TEMPLATES if has_open_sides else _LARGE)
    large = [node for node in floats if floats[node] > least]
    runs: dict[Node, list[Node]] = {}
    for node in sorted(large, key=floats.__getitem__, reverse=True):
        run = runs.get(node, [node]) + runs.get(followers[node], [followers[node]])
        if _may_join(run):
            runs.update(dict.fromkeys(run, run))
    return runs


def _may_join(run: list[Node]) -> bool:
    weights = [x.inputs[1].shape for x in run]
    overlaps = sum(len(shape) > 3 and shape[-2] > 1 for shape in weights[1:])
    return overlaps <= 1 and sum(map(math.prod, weights)) <= HOST.cached_floats()
