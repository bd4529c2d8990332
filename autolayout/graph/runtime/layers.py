"""A linear layer or a convolution of a graph, by the method that its plan names."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from autolayout.contraction.lowerings.operations import Window
from autolayout.graph.nodes import Node
from autolayout.graph.recipe import AS_CAPTURED, BY_TORCH, LayerChoice
from autolayout.graph.runtime.builder import Builder, dense_like
from autolayout.operators.lowerings.layer import Layer, product_layer
from autolayout.operators.lowerings.libraries import finished
from autolayout.operators.lowerings.methods import METHODS, suits
from autolayout.operators.lowerings.windows import (
    broadcast,
    channels_last,
    permuted,
    with_ones,
    without_ones,
)
from autolayout.operators.recipe import Recipe
from autolayout.operators.table.convolution import SETTINGS, layer_of
from autolayout.strides import order_of


def emit(builder: Builder, node: Node, choice: LayerChoice) -> tuple[Window, str]:
    """Also returns the method that it took."""
    x, weight, bias, residual = (builder.windows[source] for source in node.inputs)
    shape, settings = builder.shape(node), node.op.settings
    residual = residual and broadcast(residual, shape)
    if settings is None:
        rows, missing = math.prod(shape[:-1]), 0
        x = builder.reshaped(x, (rows, x.shape[-1]))
        residual = residual and builder.reshaped(residual, (rows, shape[-1]))
        layer = product_layer(x, weight, None)
        line = residual and product_layer(residual, weight, None).x
    else:
        missing = 5 - len(shape)
        windows = {"input": x, "weight": weight}
        layer = layer_of(settings | windows, windows)
        line = residual and with_ones(residual, 2, missing)
    layer = layer._replace(bias=bias, residual=line, activation=node.op.activation)
    out, taken = _by_method(builder, layer, choice), choice.method
    if out is None:
        taken = AS_CAPTURED if choice.method == AS_CAPTURED else BY_TORCH
        out = finished(builder.schedule, layer, _by_torch(builder, node, x, taken))
    if settings is None:
        return builder.reshaped(permuted(out, (4, 1)), shape), taken
    return without_ones(out, 2, missing), taken


def _by_method(builder: Builder, layer: Layer, choice: LayerChoice) -> Window | None:
    """A weight without a kept copy is left to torch's operator, which has a plan for that."""
    method, schedule = METHODS.get(choice.method), builder.schedule
    if method is None or layer.weight.slot not in schedule.steady:
        return None
    recipe = Recipe(compiled=choice.method not in ("onednn", "mkl"), size=choice.size)
    if (recipe.compiled and not schedule.compiles) or not suits(method, layer, True, recipe):
        return None
    return method.emit(schedule, layer, recipe)


def _by_torch(builder: Builder, node: Node, x: Window, how: str) -> Window:
    """The result has five dimensions, like a method's."""
    weight, bias = (builder.windows[source] for source in node.inputs[1:3])
    shape, settings = builder.shape(node), node.op.settings
    if settings is None:
        like = dense_like((x.shape[0], shape[-1]), (0, 1))
        return product_layer(builder.call(F.linear, (x, weight, bias), like), weight, None).x
    order: Any = channels_last(len(shape))
    if how == AS_CAPTURED:
        x, order = builder.as_captured(node.inputs[0]), order_of(*builder.captured(node.form)[3:])
    else:
        x = builder.laid_out(x, order)
    rest = [settings[name] for name in SETTINGS]
    out = builder.call(
        lambda *given: torch.convolution(*given, *rest), (x, weight, bias), dense_like(shape, order)
    )
    return with_ones(out, 2, 5 - len(shape))
