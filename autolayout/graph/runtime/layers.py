"""A linear layer or a convolution of a graph, by the method that its plan names."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autolayout.graph import runs
from autolayout.graph.affine import vectors_of
from autolayout.graph.nodes import Node, Siblings
from autolayout.graph.recipe import AS_CAPTURED, BY_TORCH, LayerChoice
from autolayout.graph.runtime.builder import GraphBuilder
from autolayout.layers import bands
from autolayout.layers.convolution import (
    Layer,
    drifts_with_channels_last,
    product_layer,
)
from autolayout.layers.epilogue import finished
from autolayout.layers.finite import require_finite
from autolayout.layers.lowering import Lowering
from autolayout.operators.table.convolution import SETTINGS, layer_of
from autolayout.program.call import named
from autolayout.program.windows import (
    Window,
    broadcast,
    channels_last,
    dense,
    permuted,
    with_ones,
    without_ones,
)
from autolayout.support.strides import order_of

_IN_PLACE = LayerChoice("in_place")  # For a weight of which no copy may be kept.


def emit_run(builder: GraphBuilder, run: list[Node], choices: list[LayerChoice]) -> dict[Node, str]:
    """In bands if there are several, and each can take its method. Returns those that they took."""
    if len(run) > 1:
        inputs = [dense(builder.shape(node), torch.float32) for node in run[:-1]]
        given = zip(run, [_input(builder, run[0]), *inputs], strict=True)
        layers = [_layer(builder, node, x, node.op.margins) for node, x in given]
        lowerings: Any = [_lowering(builder, *pair) for pair in zip(layers, choices, strict=True)]
        if all(lowerings):
            ways = [(x, choice.size) for x, choice in zip(lowerings, choices, strict=True)]
            between = [builder.sizes.rounded.values(node.shape[1:]) for node in run[:-1]]
            floats = sum(map(math.prod, between))
            out = bands.emit(builder, layers, ways, floats, runs.band_floats())
            builder.windows[run[-1]] = without_ones(out, 2, 5 - len(inputs[0].shape))
            return {node: choice.method for node, choice in zip(run, choices, strict=True)}
    taken = {}
    for node, choice in zip(run, choices, strict=True):
        builder.windows[node], taken[node] = _emit(builder, node, choice)
    return taken


def _input(builder: GraphBuilder, node: Node) -> Window:
    return builder.as_cast(node.inputs[0], node.op.dtype)


def _emit(builder: GraphBuilder, node: Node, choice: LayerChoice) -> tuple[Window, str]:
    """Also returns the method that it took."""
    x, shape, margins = _input(builder, node), builder.shape(node), node.op.margins
    if node.op.settings is None:
        x = builder.reshaped(x, (math.prod(shape[:-1]), x.shape[-1]))
    out = None
    if builder.copier and choice.method in builder.target.lowerings[Layer]:
        is_steady = builder.windows[node.inputs[1]].slot in builder.steady
        choice = choice if is_steady or choice.method == _IN_PLACE.method else _IN_PLACE
    taken = choice.method
    if margins and runs.writes_parts(taken):
        out = _by_method(builder, _layer(builder, node, x, margins), choice)
    if out is None:
        x = builder.padded(x, margins, channels_last(len(shape))) if margins else x
        out = _by_method(builder, layer := _layer(builder, node, x), choice)
        if out is None:
            drifts = not layer.is_product and drifts_with_channels_last(layer)
            taken = AS_CAPTURED if choice.method == AS_CAPTURED or drifts else BY_TORCH
            dtype = node.op.dtype if choice.is_in_16_bits else torch.float32
            summed = _by_torch(builder, node, x, taken, dtype)
            out = finished(builder, layer, summed, builder.chain)
    if node.op.settings is None:
        return builder.reshaped(permuted(out, (4, 1)), shape), taken
    return without_ones(out, 2, 5 - len(shape)), taken


def _layer(builder: GraphBuilder, node: Node, x: Window, margins: Any = ()) -> Layer:
    """With `margins`, only a kernel that takes the result's sizes as given can compute it."""
    weight, _, residual = (builder.windows[source] for source in node.inputs[1:])
    bias, scale, shift = (builder.windows[source] for source in vectors_of(node.inputs[2]))
    shape, settings = builder.shape(node), node.op.settings
    residual = residual and broadcast(residual, shape)
    if settings is None:
        residual = residual and builder.reshaped(residual, (x.shape[0], shape[-1]))
        layer = product_layer(x, weight, None)
        line = residual and product_layer(residual, weight, None).x
    else:
        windows = {"input": x, "weight": weight}
        layer, missing = layer_of(settings | windows, windows), 5 - len(shape)
        line = residual and with_ones(residual, 2, missing)
        if margins:
            before = (0,) * missing + tuple([pair[0] for pair in margins])
            padding = tuple(map(operator.add, layer.padding, before))
            layer = layer._replace(padding=padding, sizes=(1,) * missing + shape[2:])
    siblings = tuple([with_ones(builder.windows[x], 2, 3) for x in _siblings(node)])
    layer = layer._replace(bias=bias, scale=scale, shift=shift, residual=line, siblings=siblings)
    return layer._replace(
        activation=node.op.activation, dtype=node.op.dtype, is_gated=node.op.is_gated
    )


def _siblings(node: Node) -> list[Node]:
    weight = node.inputs[1]
    return weight.inputs if type(weight.op) is Siblings else []


def _lowering(builder: GraphBuilder, layer: Layer, choice: LayerChoice) -> Lowering | None:
    """A weight that is neither read in place nor copied is left to torch's operator."""
    lowering = builder.target.lowerings[Layer].get(choice.method)
    if lowering is None or (lowering.copies_weights and layer.weight.slot not in builder.steady):
        return None
    is_able = (builder.copier or not lowering.compiled) and lowering.suits(
        builder, layer, choice.size
    )
    return lowering if is_able else None


def _by_method(builder: GraphBuilder, layer: Layer, choice: LayerChoice) -> Window | None:
    lowering = _lowering(builder, layer, choice)
    return None if lowering is None else lowering.emit(builder, layer, choice.size)


def _by_torch(builder: GraphBuilder, node: Node, x: Window, how: str, dtype: torch.dtype) -> Window:
    """The result has five dimensions, like a method's."""
    weights = [builder.windows[each] for each in _siblings(node) or node.inputs[1:2]]
    bias = builder.windows[vectors_of(node.inputs[2])[0]]
    shape, settings, bias = (
        builder.shape(node),
        node.op.settings,
        bias and builder.converted(bias, dtype),
    )
    if settings is None:
        given, like = (
            (builder.converted(x, dtype), bias, *weights),
            dense((x.shape[0], shape[-1]), dtype),
        )
        return product_layer(builder.by_torch(named(_multiply), given, like), weights[0], None).x
    order: Any = channels_last(len(shape))
    if how == AS_CAPTURED:
        order = order_of(*builder.captured(node.form)[3:])
    is_as_given = how == AS_CAPTURED and x is builder.windows[node.inputs[0]]
    x = (
        builder.as_captured(node.inputs[0], dtype)
        if is_as_given
        else builder.laid_out(x, order, dtype)
    )
    rest = [settings[name] for name in SETTINGS]
    # Another layout, or padding that it has absorbed, may decide whether zeros are multiplied.
    meets_zeros = any(settings["padding"]) or settings["transposed"]
    is_changed = how != AS_CAPTURED or "pad" in node.fused
    call = named(_convolve, rest, meets_zeros and is_changed)
    out = builder.by_torch(call, (x, *weights, bias), dense(shape, x.dtype, order))
    return with_ones(out, 2, 5 - len(shape))


def _multiply(x: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
    if len(weights) == 1:
        return F.linear(x, weights[0].to(x.dtype), bias)
    biases = [None] * len(weights) if bias is None else bias.split(list(map(len, weights)))
    return torch.cat([_multiply(x, *pair) for pair in zip(biases, weights, strict=True)], 1)


def _convolve(
    settings: list[Any], is_checked: bool, x: Tensor, weight: Tensor, bias: Any
) -> Tensor:
    if is_checked:
        require_finite(weight)
    if settings[-1] > 1 and 1 in weight.shape[2:]:
        # With the channels last, torch misreads some strides of such dimensions and sums wrongly.
        weight = weight.contiguous()
    return torch.convolution(x, weight.to(x.dtype), bias, *settings)
