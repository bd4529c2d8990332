"""Finds the runs of convolutions that gain from being computed in bands."""

import math
from collections.abc import Collection

import torch

from autolayout.graph.nodes import Graph, Node
from autolayout.graph.sizes import Sizes
from autolayout.layers.convolution import Layer
from autolayout.targets.lookup import HOST


def band_floats() -> int:
    """What the threads' caches hold of a band."""
    return 2 * HOST.cached_floats() * torch.get_num_threads()


def writes_parts(method: str) -> bool:
    lowering = HOST.lowerings[Layer].get(method)
    return lowering is not None and lowering.writes_parts


def runs_of(graph: Graph, sizes: Sizes, able: Collection[Node]) -> dict[Node, list[Node]]:
    """The run of each layer that is in one. The largest values are the first to be kept cached."""
    floats = {
        node: math.prod(sizes.values(node.form.shape))
        for node in able
        if node.op.settings and not node.op.settings["transposed"] and node.form
    }
    large = [node for node in floats if floats[node] > 1.5 * band_floats()]
    runs: dict[Node, list[Node]] = {}
    users = graph.users() if large else {}
    for node in sorted(large, key=floats.__getitem__, reverse=True):
        user, *others = users[node]
        if user not in floats or others or [x is node for x in user.inputs] != [1, 0, 0, 0]:
            continue
        run = runs.get(node, [node]) + runs.get(user, [user])
        weights = [x.inputs[1].form.shape for x in run]
        overlaps = sum(len(shape) > 3 and shape[-2] > 1 for shape in weights[1:])
        if overlaps <= 1 and sum(map(math.prod, weights)) <= HOST.cached_floats():
            runs.update(dict.fromkeys(run, run))
    return runs
