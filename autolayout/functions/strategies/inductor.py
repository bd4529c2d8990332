"""Inductor as the strategy `compiled` uses it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from autolayout.torch_inductor import compile_graph

_SETTINGS: dict[str, Any] = {
    # Without these, seeded random numbers and half-precision rounding differ from the plain call's.
    "fallback_random": True,
    "emulate_precision_casts": True,
    # A forked child inherits Inductor's pool without its threads, and would wait on it for ever.
    "compile_threads": 1,
}


def backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend for Dynamo: `torch.compile(function, backend=backend)`."""
    return compile_graph(graph, inputs, _SETTINGS)
