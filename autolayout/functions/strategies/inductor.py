"""Inductor as the strategy `compiled` uses it: it fuses, and changes no value.

It compiles the operators of `fusible.py` as they are written, and calls torch for all others.
The settings hold for our compilations alone, and are in the keys of Inductor's caches.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from autolayout.engine.spec.containers import tensors_in
from autolayout.engine.spec.identity import digest
from autolayout.errors import CompilerError
from autolayout.functions.strategies import decompositions
from autolayout.functions.strategies.fusible import is_fusible
from autolayout.targets.lookup import HOST, on_host
from autolayout.torch_api import compiler_settings
from autolayout.torch_api import inductor as torch_inductor
from autolayout.torch_api.dynamo import example_of
from autolayout.torch_api.inductor import value_of

_TRIAL_FLAGS = "-shared", "-fPIC", "-O3", *compiler_settings.FLAGS
# The tracer has formulas of its own for these, which differ at ties and for NaN and infinity.
_TRACED_WHOLE = (
    *("hardshrink", "softshrink", "multi_margin_loss", "multilabel_margin_loss_forward"),
    *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"{mode}{n}d" for mode in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
)
# These only call their graphs or kernels. For others, such as `flex_attention`, Inductor has code.
_CALLERS = (
    *("cond", "while_loop", "invoke_subgraph", "with_effects", "auto_functionalized"),
    *("auto_functionalized_v2", "triton_kernel_wrapper_functional"),
    *("triton_kernel_wrapper_mutation", "run_and_save_rng_state", "run_with_rng_state"),
)


def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend for Dynamo: `torch.compile(function, backend=backend)`."""
    _refuse_unfaithful_compiler(graph)
    last_pass = torch_inductor.last_pass(_keep_to_fusible, _version())
    settings = compiler_settings.INDUCTOR | {"post_grad_custom_post_pass": last_pass}
    packets = [getattr(torch.ops.aten, name) for name in _TRACED_WHOLE]
    whole = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    with torch_inductor.tracing_whole(whole):
        return torch_inductor.compile_graph(graph, inputs, settings, decompositions.table())


def _refuse_unfaithful_compiler(graph: fx.GraphModule) -> None:
    """A wrapper script or a variable may add options that none of ours overrides."""
    tensors = tensors_in([example_of(node) for node in graph.graph.nodes])
    if sys.platform == "win32" or not any(on_host(x.device) and x.dim() for x in tensors):
        return
    if failure := HOST.failure_of((torch_inductor.cpp_compiler(),), _TRIAL_FLAGS):
        raise CompilerError(failure)


def _keep_to_fusible(graph: fx.Graph) -> None:
    for node in graph.nodes:
        name, result = str(node.target), value_of(node)
        if torch_inductor.takes_graphs(node.target) and name not in _CALLERS:
            raise NotImplementedError(f"Inductor's code for {name} is not known to be right")
        if not (torch_inductor.is_operator(node.target) and tensors_in(result)):
            continue  # It is about sizes, or is an assertion.
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        if not is_fusible(name, args, kwargs, result):
            torch_inductor.leave_to_torch(node)
        elif name == "aten.roll.default":
            torch_inductor.roll_by_index(node)


@functools.cache
def _version() -> str:
    """Inductor's caches see neither the lists nor the decompositions, so their text stands in."""
    package = resources.files("autolayout")
    own = [f"functions/strategies/{name}.py" for name in ("inductor", "fusible", "decompositions")]
    own += [f"torch_api/{name}.py" for name in ("inductor", "compiler_settings")]
    return digest([package.joinpath(path).read_text() for path in own])
