"""Reads a capture in the way that suits it: for the kernels of layers, or for fused nests."""

import contextlib
from typing import Any

import torch
from torch import fx

from autolayout.engine.spec.containers import tensors_in
from autolayout.graph import nodes
from autolayout.graph.nodes import Graph, UnsupportedError
from autolayout.graph.reading.fusion import fuse
from autolayout.graph.reading.reader import Reader
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.lookup import fuses_on
from autolayout.torch_api.dynamo import example_of

_FEWEST_FUSED = 2


def read(module: fx.GraphModule, examples: list[Any], is_step: bool) -> tuple[Graph, Graph]:
    """The graph, and the one whose hash is in the key of its plan. Raises `UnsupportedError`."""

    def reading(device: torch.device | None) -> Graph:
        graph = Reader(module, examples, device).read()
        graph.is_step = is_step
        fuse(graph)
        return graph

    try:
        layered, error = reading(None), None
    except UnsupportedError as raised:
        layered, error = None, raised
    tensors = [x for node in module.graph.nodes for x in tensors_in(example_of(node))]
    is_usual = all(x.dtype not in HALF_DTYPES for x in tensors)
    may_fuse = bool(tensors) and is_usual and fuses_on(tensors[0].device)
    if may_fuse and not (layered and _is_of_a_model(layered)):
        with contextlib.suppress(UnsupportedError):
            fused = reading(tensors[0].device)
            count = sum(type(x.op) is nodes.Fused for x in fused.nodes)
            if count >= _FEWEST_FUSED and not _is_of_a_model(fused):
                return fused, layered or fused
    if layered is None:
        raise error  # type: ignore[misc]
    return layered, layered


def _is_of_a_model(graph: Graph) -> bool:
    has_attention = any(type(x.op) in nodes.ATTENTIONS for x in graph.nodes)
    return has_attention or graph.has_layers() or (graph.is_step and graph.growth is not None)
