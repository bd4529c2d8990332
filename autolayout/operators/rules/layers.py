"""The strategies of operators that are layers: products and convolutions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from autolayout.errors import UnsuitedError
from autolayout.layers.convolution import Layer
from autolayout.layers.lowering import Lowering
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules import programs
from autolayout.operators.site import Made, Site, Strategy
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.support.dtypes import LAYER_DTYPES
from autolayout.targets.lookup import all_lowerings


class Form(NamedTuple):
    layer: Layer
    view: Callable[[Window], Window]  # From the layer's result to the operator's.


Lower = Callable[[Site, dict[str, Window]], Form | None]  # None for a call that is no layer.


def is_float32_on_host(site: Site) -> bool:
    return site.target.is_host and all(x.dtype == torch.float32 for x in site.tensors.values())


def as_layer(lower: Lower) -> list[Strategy]:
    return [
        Strategy(
            name, functools.partial(_propose, lower, name), functools.partial(_bind, lower, name)
        )
        for name in all_lowerings(Layer)
    ]


def _start(lower: Lower, name: str, site: Site) -> tuple[Builder, Form, Lowering] | None:
    lowering = site.target.lowerings.get(Layer, {}).get(name)
    dtype, *others = {x.dtype for x in site.tensors.values()}
    if lowering is None or others or dtype not in LAYER_DTYPES:
        return None
    builder, windows = programs.start(site, lowering.compiled)
    form = lower(site, windows)
    if form and form.layer.residual is None:  # Else only the whole sum may overflow.
        form = form._replace(layer=form.layer._replace(dtype=dtype))
    return form and (builder, form, lowering)


def _propose(lower: Lower, name: str, site: Site) -> list[Recipe]:
    if (found := _start(lower, name, site)) is None:
        return []
    builder, form, lowering = found
    return [Recipe(lowering.compiled, size=size) for size in lowering.variants(builder, form.layer)]


def _bind(lower: Lower, name: str, site: Site, recipe: Recipe) -> Made:
    if (found := _start(lower, name, site)) is None:
        raise UnsuitedError
    builder, (layer, view), lowering = found
    if recipe.compiled != lowering.compiled or not lowering.suits(builder, layer, recipe.size):
        raise UnsuitedError
    result = view(lowering.emit(builder, layer, recipe.size))
    return programs.finish(site, builder, [result], recipe.results, layer.x.dtype)
