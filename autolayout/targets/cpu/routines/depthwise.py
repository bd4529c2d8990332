"""A convolution with a group for each channel, by `depthwise.h`."""

import math
from typing import NamedTuple

from autolayout.layers.convolution import CHANNELS_LAST, Layer, has_parts, parts
from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.targets.cpu.routines.copy import copy
from autolayout.targets.cpu.routines.geometry import Finish, Geometry, finish, geometry, readable
from autolayout.targets.cpu.routines.routine import Source, lanes, routine, threads_for
from autolayout.targets.runner import derived

_MAX_TAPS = 512  # As in the header.
_BLOCK_PIXELS = 256


class _Parameters(NamedTuple):
    geometry: Geometry
    finish: Finish
    channels: int
    block_pixels: int


SOURCE = Source("depthwise", _Parameters, 7, ("floats", "activations", "affine"))


def suits(layer: Layer) -> bool:
    is_depthwise = lanes() <= layer.groups == layer.x.shape[1] == layer.columns
    return is_depthwise and math.prod(layer.taps) <= _MAX_TAPS and has_parts(layer)


def _pack(schedule: Schedule, weight: Window) -> Window:
    packed = schedule.new(weight.shape, (1, 2, 3, 4, 5, 0))
    copy(schedule, weight, packed)
    return packed


def emit(schedule: Schedule, layer: Layer, out: Window | None = None) -> Window:
    """Returns the result, with its channels last."""
    layer, out = readable(schedule, layer), out or schedule.new(layer.shape, CHANNELS_LAST)
    kernel = routine(SOURCE)
    for part in parts(layer, out):
        taps = math.prod(part.weight.shape[3:])
        weights = derived(schedule, part.weight, "depthwise", _pack) if taps else None
        threads = threads_for(math.prod(part.out.shape) * (taps + 4) / kernel.width)
        parameters = _Parameters(
            geometry(layer, part), finish(layer.activation), layer.groups, _BLOCK_PIXELS
        )
        schedule.launch(
            kernel, threads, parameters, layer.x, weights, *layer.affine, part.residual, part.out
        )
    return out
