"""A linear layer or a convolution of a graph, by the method that its plan names."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autolayout.graph import runs
from autolayout.graph.affine import vectors_of
from autolayout.graph.nodes import Node
from autolayout.graph.recipe import AS_CAPTURED, BY_TORCH, LayerChoice
from autolayout.graph.runtime.builder import GraphBuilder
from autolayout.layers import bands
from autolayout.layers.convolution import Layer, drifts_with_channels_last, finished, product_layer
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

_LINEAR = named(F.linear)


def emit_run(builder: GraphBuilder, run: list[Node], choices: list[LayerChoice]) -> dict[Node, str]:
    """In bands if there are several, and each can take its method. Returns those that they took."""
    if len(run) > 1:
        inputs = [
            dense(builder.shape(node), builder.captured(node.form).dtype) for node in run[:-1]
        ]
        given = zip(run, [builder.windows[run[0].inputs[0]], *inputs], strict=True)
        layers = [_layer(builder, node, x, node.op.margins) for node, x in given]
        lowerings: Any = [_lowering(builder, *pair) for pair in zip(layers, choices, strict=True)]
        if all(lowerings):
            out = bands.emit(builder, layers, lowerings, runs.band_floats())
            builder.windows[run[-1]] = without_ones(out, 2, 5 - len(inputs[0].shape))
            return {node: choice.method for node, choice in zip(run, choices, strict=True)}
    taken = {}
    for node, choice in zip(run, choices, strict=True):
        builder.windows[node], taken[node] = _emit(builder, node, choice)
    return taken


def _emit(builder: GraphBuilder, node: Node, choice: LayerChoice) -> tuple[Window, str]:
    """Also returns the method that it took."""
    x, shape, margins = builder.windows[node.inputs[0]], builder.shape(node), node.op.margins
    if node.op.settings is None:
        x = builder.reshaped(x, (math.prod(shape[:-1]), x.shape[-1]))
    out, taken = None, choice.method
    if margins and runs.writes_parts(taken):
        out = _by_method(builder, _layer(builder, node, x, margins), choice)
    if out is None:
        x = builder.padded(x, margins, channels_last(len(shape))) if margins else x
        out = _by_method(builder, layer := _layer(builder, node, x), choice)
        if out is None:
            drifts = not layer.is_product and drifts_with_channels_last(layer)
            taken = AS_CAPTURED if choice.method == AS_CAPTURED or drifts else BY_TORCH
            out = finished(builder, layer, _by_torch(builder, node, x, taken))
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
    return layer._replace(
        bias=bias, scale=scale, shift=shift, residual=line, activation=node.op.activation
    )


def _lowering(builder: GraphBuilder, layer: Layer, choice: LayerChoice) -> Lowering | None:
    """A weight without a kept copy is left to torch's operator, which has a plan for that."""
    lowering = builder.target.lowerings[Layer].get(choice.method)
    if lowering is None or layer.weight.slot not in builder.steady:
        return None
    is_able = (builder.copier or not lowering.compiled) and lowering.suits(
        builder, layer, choice.size
    )
    return lowering if is_able else None


def _by_method(builder: GraphBuilder, layer: Layer, choice: LayerChoice) -> Window | None:
    lowering = _lowering(builder, layer, choice)
    return None if lowering is None else lowering.emit(builder, layer, choice.size)


def _by_torch(builder: GraphBuilder, node: Node, x: Window, how: str) -> Window:
    """The result has five dimensions, like a method's."""
    weight, bias = builder.windows[node.inputs[1]], builder.windows[vectors_of(node.inputs[2])[0]]
    shape, settings = builder.shape(node), node.op.settings
    if settings is None:
        like = dense((x.shape[0], shape[-1]), x.dtype)
        return product_layer(builder.by_torch(_LINEAR, (x, weight, bias), like), weight, None).x
    order: Any = channels_last(len(shape))
    if how == AS_CAPTURED:
        order = order_of(*builder.captured(node.form)[3:])
        x = builder.laid_out(x, order) if node.op.margins else builder.as_captured(node.inputs[0])
    else:
        x = builder.laid_out(x, order)
    rest = [settings[name] for name in SETTINGS]
    # Another layout, or padding that it has absorbed, may decide whether zeros are multiplied.
    meets_zeros = any(settings["padding"]) or settings["transposed"]
    is_changed = how != AS_CAPTURED or "pad" in node.fused
    call = named(_convolve, rest, meets_zeros and is_changed)
    out = builder.by_torch(call, (x, weight, bias), dense(shape, x.dtype, order))
    return with_ones(out, 2, 5 - len(shape))


def _convolve(
    settings: list[Any], is_checked: bool, x: Tensor, weight: Tensor, bias: Any
) -> Tensor:
    if is_checked:
        require_finite(weight)
    return torch.convolution(x, weight, bias, *settings)
