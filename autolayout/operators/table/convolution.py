"""Convolutions in one to three dimensions: grouped, depthwise and transposed ones too."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.argument_spec import Fields
from autolayout.layers.convolution import Layer, drifts_with_channels_last
from autolayout.layers.finite import require_finite
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules import programs
from autolayout.operators.rules.layers import Form, as_layer, is_float32_on_host
from autolayout.operators.rules.layouts import restorer
from autolayout.operators.rules.relayout import contiguous, image_orders, relayout, require_proposed
from autolayout.operators.rules.widening import widening
from autolayout.operators.site import Made, Operator, Site, Strategy, Values
from autolayout.program.windows import Window, with_ones, without_ones
from autolayout.support.strides import Order
from autolayout.torch_api.cover import resuming
from autolayout.torch_api.dispatcher import convolution_route

SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")

_LONG_FROM = 1 << 20  # Multiplications, as if the stride were 1.


def is_long(x: Tensor, weight: Tensor, *_: Any) -> bool:
    return x.dim() > 2 and x.numel() * weight.numel() >= _LONG_FROM * x.size(1)


def per_axis(values: Values, name: str) -> tuple[int, ...]:
    given = tuple(values[name])
    return given * (len(values["input"].shape) - 2) if len(given) == 1 else given


def result_sizes(values: Values) -> tuple[int, ...]:
    """Raises `ValueError` for some of the calls that torch refuses. `route` raises for others."""
    sizes, names = [], ("stride", "padding", "dilation", "output_padding")
    shapes = values["input"].shape[2:], values["weight"].shape[2:]
    for size, taps, *rest in zip(*shapes, *(per_axis(values, x) for x in names), strict=True):
        stride, padding, dilation, extra = rest
        reach = dilation * (taps - 1) + 1
        if min(stride, dilation) < 1 or not 0 <= extra < max(stride, dilation) or padding < 0:
            raise ValueError("a setting is out of range")
        if values["transposed"]:
            sizes.append((size - 1) * stride - 2 * padding + reach + extra)
        else:
            sizes.append((size + 2 * padding - reach) // stride + 1)
    if not 1 <= len(sizes) <= 3 or any(size < 1 for size in sizes):
        raise ValueError("the result would be empty")
    return tuple(sizes)


def layer_of(values: Values, windows: dict[str, Window]) -> Layer:
    sizes = result_sizes(values)
    missing = 3 - len(sizes)
    x, weight = (with_ones(windows[name], 2, missing) for name in ("input", "weight"))
    return Layer(
        x,
        weight,
        windows.get("bias"),
        (1,) * missing + sizes,
        (1,) * missing + per_axis(values, "stride"),
        (0,) * missing + per_axis(values, "padding"),
        (1,) * missing + per_axis(values, "dilation"),
        values["groups"],
        values["transposed"],
    )


def lower(site: Site, windows: dict[str, Window]) -> Form:
    missing = 5 - site["input"].dim()
    return Form(layer_of(site.values, windows), lambda out: without_ones(out, 2, missing))


def route(values: Values) -> Fields:
    tensors = values["input"], values["weight"], values.get("bias")
    return (("route", convolution_route(*tensors, *(values[name] for name in SETTINGS))),)


def terms(site: Site) -> int:
    return site["weight"].numel() // site["weight"].shape[int(site["transposed"])]


def _propose_product(site: Site) -> list[Recipe]:
    x, weight = site["input"], site["weight"]
    is_pointwise = math.prod(weight.shape[2:]) == site["groups"] == 1 and not any(site["padding"])
    is_exact = x.itemsize > 2 and x.is_floating_point()  # Else adding the bias would round again.
    suits = is_pointwise and is_exact and x.is_contiguous() and site.target.is_host
    return [Recipe()] * (suits and set(site["stride"]) == {1} and not any(site["output_padding"]))


def _bind_product(site: Site, recipe: Recipe) -> Made:
    """With the channels first, a convolution of 1 by 1 is a product that needs no copy."""
    require_proposed(recipe, _propose_product(site))
    (images, _, *sizes), is_transposed = site["input"].shape, site["transposed"]
    restore = restorer(site, recipe.results, False)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        matrix = weight.flatten(1).T if is_transposed else weight.flatten(1)
        out = resuming(torch.bmm, matrix.expand(images, -1, -1), x.flatten(2))
        out = out if bias is None else out.add_(bias.unsqueeze(1))
        return restore(out.view(images, -1, *sizes))

    return Made(run)


def _orders(site: Site, rank: int) -> list[Order]:
    if is_float32_on_host(site):
        layer = layer_of(site.values, programs.windows_of(site))
        if drifts_with_channels_last(layer):
            return contiguous(site, rank)
    return image_orders(site, rank)


def _check_weight(given: Sequence[Tensor], result: Tensor) -> None:
    require_finite(given[1])


OPERATORS = [
    Operator(
        "convolution",
        is_long,
        (
            *as_layer(lower),
            Strategy("product", _propose_product, _bind_product, nests=True),
            widening(lambda given: require_finite(given[1])),
            relayout(["input", "weight"], _orders, check_on_host=_check_weight),
        ),
        weights=("weight",),
        noisy=("input", "weight", "bias"),
        exact=("weight",),
        terms=terms,
        fields=route,
    )
]
