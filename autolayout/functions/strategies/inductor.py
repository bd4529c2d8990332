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
from autolayout.targets.cpu.kernels import toolchain
from autolayout.torch_api import inductor as torch_inductor
from autolayout.torch_api.dynamo import example_of
from autolayout.torch_api.inductor import value_of

_FLAGS = "-fno-fast-math", "-ffp-contract=off", "-fwrapv"
_TRIAL_FLAGS = "-shared", "-fPIC", "-O3", *_FLAGS
# Each is set even where it is the default, since a variable or the program may have changed that.
_SETTINGS: dict[str, Any] = {
    # Without these, seeded random numbers and half-precision rounding differ from the plain call's.
    "fallback_random": True,
    "emulate_precision_casts": True,
    # A forked child inherits Inductor's pool without its threads, and would wait on it for ever.
    "compile_threads": 1,
    # These rewrite by the algebra of real numbers, in which x + 0 is x and 0 * x is 0.
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
    "constant_and_index_propagation": False,
    "use_pre_grad_passes": False,
    "freezing": False,
    "joint_custom_pre_pass": None,
    "joint_custom_post_pass": None,
    "post_grad_custom_pre_pass": None,
    # Torch's kernels get their tensors as in the plain call, and what they return is checked.
    "layout_optimization": False,
    "force_layout_optimization": False,
    "comprehensive_padding": False,
    "keep_output_stride": True,
    "size_asserts": True,
    "implicit_fallbacks": True,
    "use_post_grad_passes": True,
    "nan_asserts": False,
    "unsafe_skip_cache_dynamic_shape_guards": False,
    "assume_32bit_indexing": False,
    # The code is that which the sweep has run.
    "cpu_backend": "cpp",
    "cuda_backend": "triton",
    "cpp_wrapper": False,
    "triton.cudagraphs": False,
    "use_fast_math": False,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "cpp.use_decompose_tanh": False,
    "cpp.enable_unsafe_math_opt_flag": False,
    # Inductor puts this after "-ffp-contract=", at the end of its flags for arithmetic. With flags
    # of our own, no library is shared with a compilation whose compiler had no trial.
    "cpp.enable_floating_point_contract_flag": " ".join(["off", *_FLAGS]),
}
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
    settings = _SETTINGS | {"post_grad_custom_post_pass": last_pass}
    packets = [getattr(torch.ops.aten, name) for name in _TRACED_WHOLE]
    whole = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    with torch_inductor.tracing_whole(whole):
        return torch_inductor.compile_graph(graph, inputs, settings, decompositions.table())


def _refuse_unfaithful_compiler(graph: fx.GraphModule) -> None:
    """A wrapper script or a variable may add options that none of ours overrides."""
    tensors = tensors_in([example_of(node) for node in graph.graph.nodes])
    if sys.platform == "win32" or not any(x.device.type == "cpu" and x.dim() for x in tensors):
        return
    if failure := toolchain.failure_of((torch_inductor.cpp_compiler(),), _TRIAL_FLAGS):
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
    return digest([package.joinpath(path).read_text() for path in (*own, "torch_api/inductor.py")])
