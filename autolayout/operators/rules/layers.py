"""The strategies of operators that are layers: products and convolutions in float32."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from autolayout.errors import UnsuitedError
from autolayout.layers.convolution import Layer
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules import scheduled
from autolayout.operators.site import Made, Site, Strategy
from autolayout.program.operations import Window
from autolayout.targets.cpu.methods import METHODS, Method, suits


class Form(NamedTuple):
    layer: Layer
    view: Callable[[Window], Window]  # From the layer's result to the operator's.


Lowering = Callable[[Site, dict[str, Window]], Form | None]  # None for a call that is no layer.


def is_float32_on_cpu(site: Site) -> bool:
    return site.on_cpu and all(x.dtype == torch.float32 for x in site.tensors.values())


def as_layer(lower: Lowering) -> list[Strategy]:
    return [
        Strategy(x.name, functools.partial(_propose, lower, x), functools.partial(_bind, lower, x))
        for x in METHODS.values()
    ]


def _propose(lower: Lowering, method: Method, site: Site) -> list[Recipe]:
    schedule, windows = scheduled.start(site, False)
    form = lower(site, windows) if is_float32_on_cpu(site) else None
    return method.propose(form.layer, form.layer.weight.slot in schedule.steady) if form else []


def _bind(lower: Lowering, method: Method, site: Site, recipe: Recipe) -> Made:
    schedule, windows = scheduled.start(site, recipe.compiled)
    form = lower(site, windows) if is_float32_on_cpu(site) else None
    if not (form and suits(method, form.layer, form.layer.weight.slot in schedule.steady, recipe)):
        raise UnsuitedError
    result = form.view(method.emit(schedule, form.layer, recipe))
    return scheduled.finish(site, schedule, [result], recipe.results)
