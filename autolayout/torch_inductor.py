"""Inductor's private APIs, each behind a plain name. Nothing imports Inductor until it is called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule


def compile_graph(
    graph: GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any]
) -> Callable[..., Any]:
    """Compile a graph of Dynamo's with settings that hold for its forward and backward alone."""
    from torch._inductor import compile_fx

    compiled: Any = compile_fx.compile_fx(graph, inputs, config_patches=dict(settings))
    return compiled
