"""Pooling with the channels last, by `pool.h`."""

import math
from typing import Any, NamedTuple

from autolayout.layers.convolution import CHANNELS_LAST, Sizes
from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.targets.cpu.routines.geometry import with_channels_inside
from autolayout.targets.cpu.routines.routine import (
    Quadruple,
    Source,
    Triple,
    routine,
    threads_for,
)


class Pooling(NamedTuple):
    taps: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
    largest: int
    counts_padding: int


class _Parameters(NamedTuple):
    pooling: Pooling
    pixels: Quadruple
    x_sizes: Triple
    x_strides: Quadruple
    channels: int
    block_channels: int


SOURCE = Source("pool", _Parameters, 2, ("floats",))


def emit(schedule: Schedule, x: Window, pooling: Pooling, sizes: Sizes) -> Window:
    """`x` has five dimensions, and a register of channels or more. `sizes` are the result's."""
    x, (images, channels) = with_channels_inside(schedule, x), x.shape[:2]
    out, kernel = schedule.new((images, channels, *sizes), CHANNELS_LAST), routine(SOURCE)
    rest: Any = (images, *sizes), x.shape[2:], (x.strides[0], *x.strides[2:]), channels, 256
    parameters = _Parameters(pooling, *rest)
    threads = threads_for(math.prod(out.shape) * math.prod(pooling.taps) / 4)
    schedule.launch(kernel, threads, parameters, x, out)
    return out
