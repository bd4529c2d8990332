"""Which values of 16 bits a graph may hold in float32, and which it must round.

Kernels compute in float32, and their results stay so from layer to layer. That is more exact than
the plain call, and spares the conversions. A value is rounded where the code casts it, where the
caller gets it, and where an operator reads it that is not known to mean the same in float32.
"""

import functools
import math
from typing import Any

import torch
from torch import fx

from autolayout.engine.spec.containers import leaves
from autolayout.graph import nodes
from autolayout.graph.nodes import Graph, Node, UnsupportedError, Widening
from autolayout.graph.reading.constants import combined
from autolayout.graph.reading.writes import argument
from autolayout.layers.chain import BINARY, HALF_RANGE, MAX_INPUTS, Step
from autolayout.program.call import named
from autolayout.support.dtypes import HALF_DTYPES, LAYER_DTYPES

_NAMES = {
    Widening.SELECTS: """getitem index_select gather roll flip repeat repeat_interleave stack pad
        where masked_fill maximum minimum amax amin pixel_shuffle unfold max_pool1d max_pool2d
        max_pool3d adaptive_max_pool2d""",
    Widening.STAYS_IN_RANGE: """softmax softmin sin cos erf sqrt mean mish glu adaptive_avg_pool1d
        adaptive_avg_pool2d adaptive_avg_pool3d scaled_dot_product_attention""",
    Widening.COMPUTES: """add sub mul div truediv pow rsqrt reciprocal log log_softmax softplus
        prelu elu sum cumsum norm normalize var std interpolate layer_norm group_norm instance_norm
        batch_norm avg_pool1d avg_pool2d avg_pool3d""",
    Widening.MULTIPLIES: """matmul mm bmm addmm baddbmm einsum linear conv1d conv2d conv3d
        conv_transpose1d conv_transpose2d conv_transpose3d""",
}
_WIDENINGS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_GROWING = (*BINARY, "exp", "leaky_relu")  # Steps of a chain.
_VIEWS = nodes.View, nodes.Reshape
_LARGEST_HALF = torch.finfo(torch.float16).max


def widening_of(name: str, plain: Node) -> Widening:
    """For a function of torch. An argument such as `dtype=` or `rounding_mode=` forbids it."""
    template = plain.op.template
    floats = {x.dtype for x in (plain, *plain.inputs) if not x.dtype or _is_inexact(x.dtype)}
    named = {x for x in leaves((template.args, template.kwargs)) if type(x) is torch.dtype}
    is_plain = named <= {torch.float32} and not template.kwargs.get("rounding_mode")
    has_half = floats <= set(LAYER_DTYPES) and not floats.isdisjoint(HALF_DTYPES)
    return _WIDENINGS.get(name, Widening.NEVER) if is_plain and has_half else Widening.NEVER


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def rounded_values(graph: Graph) -> set[Node]:
    """What one operator reads rounded, all must. Else `x - x.floor()` could be negative.

    So must the readers of what it was picked from. Else `x == x.amax()` might hold nowhere.
    """
    exact: set[Node] = set()
    for node in reversed(graph.nodes):
        is_strict = type(node.op) is nodes.Opaque and node.op.widening is Widening.NEVER
        if is_strict or type(node.op) is nodes.Rounded or (node in exact and _passes_on(node.op)):
            exact.update(node.sources())
    made = [x for x in exact if type(x.op) not in _VIEWS and not x.constant]
    return {x for x in made if x.dtype in HALF_DTYPES}


def _passes_on(op: Any) -> bool:
    """Whether its results may be the very values of its inputs."""
    if type(op) is nodes.Opaque:
        return op.widening is Widening.SELECTS
    if type(op) is nodes.Chain:
        return all(step.name in ("clamp", "abs") for step in op.steps)
    return type(op) in (*_VIEWS, nodes.Join, nodes.Pad, nodes.Lookup) or (
        type(op) is nodes.Pool and op.largest
    )


def may_overflow(node: Node) -> bool:
    """For an operator of torch that gives float16 in the plain call, and here float32."""
    if node.op.widening in (Widening.COMPUTES, Widening.MULTIPLIES):
        return True
    given = leaves((node.op.template.args, node.op.template.kwargs))
    is_large = any(type(x) in (int, float) and _LARGEST_HALF < abs(x) < math.inf for x in given)
    return is_large or any(x.dtype in (torch.float32, torch.bfloat16) for x in node.sources())


def cast_weights(graph: Graph) -> None:
    """As autocast does for float16, in which a weight or a bias may overflow."""

    @functools.cache
    def cast(node: Any) -> Node | None:
        if node is None or node.dtype == torch.float16:
            return node
        form = node.form._replace(dtype=torch.float16)
        if not (node.constant and form.is_fixed()):
            return Node(node.name, nodes.Rounded(), [node], form)
        return Node(node.name, nodes.Folded(), [], form, combined(named(torch.Tensor.half), [node]))

    for layer in graph.layers():
        if layer.op.dtype == torch.float16:
            layer.inputs[1:3] = map(cast, layer.inputs[1:3])


def steps_of(chain: Node) -> tuple[Step, ...]:
    """With a last one for the range of float16, if its result could leave that."""
    steps = chain.op.steps
    if chain.dtype != torch.float16 or steps[-1].name not in _GROWING:
        return steps
    last = MAX_INPUTS + len(steps) - 1
    return *steps, Step(HALF_RANGE, last, last)


class Autocast:
    """Follows the CPU's autocast through the blocks of a graph that is being read."""

    def __init__(self) -> None:
        self._states = [(torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))]

    @property
    def dtype(self) -> torch.dtype | None:
        is_on, dtype = self._states[-1]
        return dtype if is_on else None

    def switch(self, node: fx.Node) -> None:
        """The end of a block has one argument, which is the node of its start."""
        if node.all_input_nodes:
            self._states.pop()
        elif argument(node, 0, "device_type") != "cpu":
            self._states.append(self._states[-1])
        else:
            dtype = argument(node, 1, "dtype") or self._states[-1][1]
            self._states.append(
                (argument(node, 2, "enabled", True) and dtype in HALF_DTYPES, dtype)
            )

    def require_closed(self) -> None:
        if len(self._states) != 1:
            raise UnsupportedError("it ends within a block of autocast")
