"""A convolution with a group for each channel, by `depthwise.h`."""

import math
from typing import NamedTuple

import torch

from autolayout.layers.convolution import CHANNELS_LAST, Layer, has_parts, parts
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.targets.cpu.routines.geometry import Finish, Geometry, finish, geometry, readable
from autolayout.targets.cpu.routines.routine import Source, lanes, launch, routine, threads_for

_MAX_TAPS = 512  # As in the header.
_BLOCK_PIXELS = 256


class _Parameters(NamedTuple):
    geometry: Geometry
    finish: Finish
    channels: int
    block_pixels: int


SOURCE = Source("depthwise", _Parameters, 7, ("floats", "activations", "affine"))


def suits(layer: Layer) -> bool:
    is_depthwise = lanes(torch.float32) <= layer.groups == layer.x.shape[1] == layer.columns
    return is_depthwise and math.prod(layer.taps) <= _MAX_TAPS and has_parts(layer)


def _pack(builder: Builder, weight: Window) -> Window:
    packed = builder.new(weight.shape, torch.float32, (1, 2, 3, 4, 5, 0))
    builder.copy(weight, packed)
    return packed


def emit(builder: Builder, layer: Layer) -> Window:
    """Returns the result, with its channels last."""
    layer, kernel = readable(builder, layer), routine(SOURCE, torch.float32).within(layer.dtype)
    out = layer.out or builder.new(layer.shape, kernel.dtype, CHANNELS_LAST)
    for part in parts(layer, out):
        taps = math.prod(part.weight.shape[3:])
        weights = builder.derived(part.weight, "depthwise", _pack) if taps else None
        threads = threads_for(math.prod(part.out.shape) * (taps + 4) / kernel.width)
        parameters = _Parameters(geometry(layer, part), finish(layer), layer.groups, _BLOCK_PIXELS)
        launch(
            builder,
            kernel,
            threads,
            parameters,
            layer.x,
            weights,
            *layer.affine,
            part.residual,
            part.out,
        )
    return out
