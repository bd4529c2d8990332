"""The gradients of a convolution. That of its input is a convolution itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autolayout.errors import UnsuitedError
from autolayout.layers.convolution import WeightGradient
from autolayout.layers.finite import require_finite
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules import programs
from autolayout.operators.rules.layers import is_float32_on_host
from autolayout.operators.rules.layouts import restorer
from autolayout.operators.rules.relayout import image_orders, relayout, require_proposed
from autolayout.operators.rules.widening import widening
from autolayout.operators.site import Made, Operator, Site, Strategy
from autolayout.operators.table import convolution
from autolayout.operators.table.convolution import per_axis
from autolayout.program.builder import Builder
from autolayout.program.windows import with_ones, without_ones
from autolayout.torch_api.cover import resuming


def _is_valid(site: Site) -> bool:
    """Whether the gradient has the shape of the result, and the bias one for each channel."""
    layer = convolution.layer_of(site.values, programs.windows_of(site))
    shape = (*layer.shape[:2], *convolution.result_sizes(site.values))
    has_bias = not site["output_mask"][2] or site["bias_sizes"] == [layer.columns]
    return site["grad_output"].shape == shape and has_bias and site.target.is_host


def _propose_apart(site: Site) -> list[Recipe]:
    is_real = site["input"].is_floating_point()
    return [Recipe()] * (site["output_mask"][0] and is_real and _is_valid(site))


def _bind_apart(site: Site, recipe: Recipe) -> Made:
    """The gradient of the input and that of the weight, each by a plan of its own."""
    require_proposed(recipe, _propose_apart(site))
    values, (_, *others) = site.values, site["output_mask"]
    stride, padding, dilation = (per_axis(values, name) for name in convolution.SETTINGS[:3])
    is_transposed, extra = site["transposed"], [0] * len(stride)
    back = values | {"input": site["grad_output"], "transposed": not is_transposed}
    sizes = convolution.result_sizes(back | {"output_padding": extra})
    if not is_transposed:
        extra = [want - has for want, has in zip(site["input"].shape[2:], sizes, strict=True)]
    elif sizes != site["input"].shape[2:]:
        raise UnsuitedError
    settings = stride, padding, dilation, not is_transposed, extra, site["groups"]
    of_weight = site.caller(output_mask=[False, *others])
    restore = restorer(site, recipe.results, False)

    def run(gradient: Tensor, x: Tensor, weight: Tensor) -> Any:
        require_finite(weight)
        rest = resuming(of_weight, gradient, x, weight)[1:] if any(others) else (None, None)
        return restore((resuming(torch.convolution, gradient, weight, None, *settings), *rest))

    return Made(run, site["grad_output"].nbytes + site["input"].nbytes)


def _of_weight(site: Site) -> tuple[Builder, WeightGradient]:
    builder, windows = programs.start(site, True)
    y = with_ones(windows["grad_output"], 2, 5 - site["input"].dim())
    return builder, WeightGradient(convolution.layer_of(site.values, windows), y)


def _propose_winograd(site: Site) -> list[Recipe]:
    if site["output_mask"][:2] != [False, True] or not is_float32_on_host(site):
        return []
    suits = _is_valid(site) and site.target.lowering_for(*_of_weight(site))
    return [Recipe(compiled=True)] if suits else []


def _bind_winograd(site: Site, recipe: Recipe) -> Made:
    require_proposed(recipe, _propose_winograd(site))
    (builder, gradient), rank = _of_weight(site), site["input"].dim()
    sums = site.target.emit(builder, gradient)
    made = programs.finish(site, builder, [without_ones(sums, 2, 5 - rank)], recipe.results[1:2])

    def run(gradient: Tensor, x: Tensor, weight: Tensor) -> Any:
        return None, made.run(gradient, x, weight), _of_bias(site, gradient)

    return made._replace(run=run)


def _of_bias(site: Site, gradient: Tensor) -> Tensor | None:
    return gradient.sum([0, *range(2, gradient.dim())]) if site["output_mask"][2] else None


def _check_weights(given: Sequence[Tensor], result: Sequence[Tensor]) -> None:
    require_finite(given[2])
    require_finite(result[1])


_TENSORS = ("input", "grad_output", "weight")
_RELAYOUT = relayout(_TENSORS, image_orders, check_on_host=_check_weights)


def _bind_relayout(site: Site, recipe: Recipe) -> Made:
    """With the channels last, oneDNN takes the bias's gradient from one long sum, which drifts."""
    *others, has_bias = site["output_mask"]
    if not (has_bias and site.target.is_host):
        return _RELAYOUT.bind(site, recipe)
    if not (any(others) and _is_valid(site)):
        raise UnsuitedError
    without = replace(site, values=site.values | {"output_mask": [*others, False]})
    made = _RELAYOUT.bind(without, replace(recipe, results=(*recipe.results[:2], None)))

    def run(gradient: Tensor, x: Tensor, weight: Tensor) -> Any:
        return *made.run(gradient, x, weight)[:2], _of_bias(site, gradient)

    return made._replace(run=run)


def _require_all_finite(given: Sequence[Tensor]) -> None:
    """Each of them meets the padding in some kernels, and not in others."""
    for tensor in given:
        require_finite(tensor)


def _terms(site: Site) -> int:
    gradient = site["grad_output"]
    return max(
        gradient.numel() // gradient.shape[1], site["weight"].numel() // site["input"].shape[1]
    )


OPERATORS = [
    Operator(
        "convolution_backward",
        lambda _, x, weight, *rest: convolution.is_long(x, weight),
        (
            Strategy("winograd", _propose_winograd, _bind_winograd),
            Strategy("apart", _propose_apart, _bind_apart, nests=True),
            widening(_require_all_finite, nests=True),
            replace(_RELAYOUT, bind=_bind_relayout),
        ),
        noisy=_TENSORS,
        exact=("weight",),
        terms=_terms,
        fields=convolution.route,
    )
]
