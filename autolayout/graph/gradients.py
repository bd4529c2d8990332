"""A graph that needs gradients keeps its operators and autograd. Only its layouts change."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from autolayout.engine.spec.containers import tensors_in
from autolayout.graph.reading.aliases import Aliases
from autolayout.graph.reading.reader import is_torchs, plain_name
from autolayout.graph.reading.writes import argument, name_of, written_by
from autolayout.program.windows import channels_last
from autolayout.support.strides import dense_strides, is_dense_in
from autolayout.torch_api.dynamo import example_of, traced_value
from autolayout.torch_api.layouts import LONGEST_CONVOLUTION, LONGEST_SUM

_CONVOLUTIONS = ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d")
# They give the same values in either layout, and keep the one that they get.
_FOLLOWERS = (
    *("batch_norm", "relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish"),
    *("sigmoid", "tanh", "add", "sub", "mul", "cat", "max_pool2d", "avg_pool2d", "interpolate"),
)


def are_needed(module: fx.GraphModule) -> bool:
    examples = [
        x
        for node in module.graph.nodes
        for x in tensors_in(example_of(node))
        if node.op != "placeholder"
    ]
    # A view of a parameter says that it needs them, even where nothing is recorded.
    return any(x.requires_grad and x.grad_fn is not None for x in examples)


def _in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    if is_dense_in(x, order):
        return x
    return x.contiguous() if order[1] == 1 else x.contiguous(memory_format=_FORMATS[len(order)])


_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _is_image(node: Any) -> bool:
    example = example_of(node)
    return isinstance(example, Tensor) and example.dim() in _FORMATS and _is_contiguous(example)


def _is_contiguous(example: Tensor) -> bool:
    """By its strides in this call: asking about symbolic ones would add guards."""
    shape, strides = ([traced_value(n) for n in x] for x in (example.shape, example.stride()))
    return tuple(strides) == dense_strides(shape, range(len(shape)))


def _follows(node: fx.Node) -> bool:
    factor = node.kwargs.get("scale_factor", node.args[2] if len(node.args) > 2 else None)
    is_exact = name_of(node) != "interpolate" or factor in (2, 4)
    is_known = is_torchs(node) and plain_name(node) in (*_FOLLOWERS, *_CONVOLUTIONS)
    return is_known and is_exact and not _drifts(node)


def _drifts(node: fx.Node) -> bool:
    """Whether torch's kernel would add a long sum one term at a time, with the channels last."""
    name, shape = name_of(node), [traced_value(n) for n in getattr(example_of(node), "shape", ())]
    is_long = len(shape) > 1 and math.prod(shape) > LONGEST_SUM * shape[1]
    if name == "batch_norm":
        return is_long and bool(argument(node, 5, "training"))
    if name not in _CONVOLUTIONS:
        return False
    weight, bias = (argument(node, at, x) for at, x in ((1, "weight"), (2, "bias")))
    terms = math.prod(map(traced_value, example_of(weight).shape[1:]))
    return terms > LONGEST_CONVOLUTION or (is_long and bias and example_of(bias).requires_grad)


def with_channels_last(module: fx.GraphModule) -> fx.GraphModule | None:
    """Convolutions, and what follows them, get their channels last. Other operators, random ones
    among them, see the strides that they saw before, and so does the caller.

    Arguments are never copied, so backward still notices a later write to them.
    """
    aliases, graph = Aliases(module.graph), fx.Graph()
    old = list(module.graph.nodes)
    returned = {x for node in old[-1].all_input_nodes for x in aliases.storages[node]}
    fixed = aliases.given | aliases.written | returned
    fixed |= {
        x
        for node in old
        if not _follows(node)
        for y in written_by(node)
        for x in aliases.storages[y]
    }
    # A view would be of a copy, so what has views keeps its layout too.
    fixed |= {
        x
        for node in old
        if not _follows(node)
        for y in node.all_input_nodes
        for x in aliases.storages[node] & aliases.storages[y]
    }
    values: dict[fx.Node, fx.Node] = {}
    last: set[fx.Node] = set()

    def arranged(node: fx.Node, is_last: bool) -> fx.Node:
        if (
            (node in last) == is_last
            or not _is_image(node)
            or aliases.storages[node] & aliases.given
        ):
            return values[node]
        rank = example_of(node).dim()
        order = channels_last(rank) if is_last else tuple(range(rank))
        return graph.call_function(_in_order, (values[node], order))

    for node in old:
        is_free = _follows(node) and _is_image(node) and not aliases.storages[node] & fixed
        sources = (
            written_by(node)[:1]
            if aliases.storages[node]
            & {x for y in node.all_input_nodes for x in aliases.storages[y]}
            else node.all_input_nodes
        )
        is_last = is_free and (name_of(node) in _CONVOLUTIONS or bool(last.intersection(sources)))
        values[node] = graph.node_copy(node, lambda x, is_last=is_last: arranged(x, is_last))  # type: ignore[misc]
        if is_last and name_of(node) in _CONVOLUTIONS and node.args[0] not in last:
            values[node] = graph.call_function(
                _in_order, (values[node], channels_last(example_of(node).dim()))
            )
        if is_last:
            last.add(node)
    return fx.GraphModule(module, graph) if len(last) > 2 else None
