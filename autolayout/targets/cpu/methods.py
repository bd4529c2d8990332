"""The ways of computing a layer. Each leaves its result with the channels last."""

import math
from collections.abc import Callable
from typing import NamedTuple

from autolayout.layers.convolution import Layer, drifts_with_channels_last, has_parts
from autolayout.operators.recipe import Recipe
from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.targets.cpu import libraries
from autolayout.targets.cpu.routines import depthwise, panels, winograd
from autolayout.torch_api import libraries as torch_libraries

_COMPILED = Recipe(compiled=True)
_MAX_TAPS = 2048  # For each row of a block, a thread holds a pointer to each.
_MAX_ROW_FOR_MKL = 1024


class Method(NamedTuple):
    name: str
    propose: Callable[[Layer, bool], list[Recipe]]  # Given whether the weight is steady.
    emit: Callable[[Schedule, Layer, Recipe], Window]


def _packed(layer: Layer, is_steady: bool) -> list[Recipe]:
    suits = has_parts(layer) and not depthwise.suits(layer) and math.prod(layer.taps) <= _MAX_TAPS
    return [_COMPILED] * suits


def _winograd(layer: Layer, is_steady: bool) -> list[Recipe]:
    return [Recipe(compiled=True, size=size) for size in winograd.SIZES if winograd.suits(layer)]


def _onednn(layer: Layer, is_steady: bool) -> list[Recipe]:
    suits = is_steady and torch_libraries.has_onednn() and not layer.is_transposed
    return [Recipe()] * (suits and (layer.is_product or not drifts_with_channels_last(layer)))


def _by_onednn(schedule: Schedule, layer: Layer, recipe: Recipe) -> Window:
    if layer.is_product:
        return libraries.product(schedule, layer, by_mkl=False)
    return libraries.convolution(schedule, layer)


def _mkl(layer: Layer, is_steady: bool) -> list[Recipe]:
    suits = is_steady and layer.is_product and torch_libraries.has_mkl()
    return [Recipe(size=layer.sizes[2])] * suits


def _by_mkl(schedule: Schedule, layer: Layer, recipe: Recipe) -> Window:
    """Each other number of rows would need a copy of its own, so oneDNN takes those.

    It also takes a long single row, of which MKL would make one sum that drifts.
    """
    rows, depth = layer.sizes[2], layer.x.shape[1]
    drifts = rows == 1 and depth > _MAX_ROW_FOR_MKL
    return libraries.product(schedule, layer, by_mkl=recipe.size == rows and not drifts)


METHODS = {
    method.name: method
    for method in (
        Method("winograd", _winograd, lambda s, layer, x: winograd.emit(s, layer, x.size)),
        Method("packed", _packed, lambda s, layer, _: panels.emit(s, layer)),
        Method(
            "depthwise",
            lambda layer, _: [_COMPILED] * depthwise.suits(layer),
            lambda s, layer, _: depthwise.emit(s, layer),
        ),
        Method("onednn", _onednn, _by_onednn),
        Method("mkl", _mkl, _by_mkl),
    )
}


def suits(method: Method, layer: Layer, is_steady: bool, recipe: Recipe) -> bool:
    proposals = method.propose(layer, is_steady)
    return recipe.as_proposed() in proposals or (method.name == "mkl" and bool(proposals))
