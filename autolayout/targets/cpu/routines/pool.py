"""Pooling with the channels last, by `pool.h`."""

import math
from typing import Any, NamedTuple

import torch

from autolayout.layers.convolution import CHANNELS_LAST
from autolayout.layers.resampling import Pool, Pooling
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.targets.cpu.routines.geometry import with_channels_inside
from autolayout.targets.cpu.routines.routine import (
    Quadruple,
    Source,
    Triple,
    lanes,
    launch,
    routine,
    threads_for,
)


class _Parameters(NamedTuple):
    pooling: Pooling
    pixels: Quadruple
    x_sizes: Triple
    x_strides: Quadruple
    channels: int
    block_channels: int


SOURCE = Source("pool", _Parameters, 2, ("floats",))


def suits(layer: Pool) -> bool:
    return layer.x.shape[1] >= lanes(torch.float32)


def emit(builder: Builder, layer: Pool) -> Window:
    x, pooling, sizes = layer
    x, (images, channels) = with_channels_inside(builder, x), x.shape[:2]
    out = builder.new((images, channels, *sizes), x.dtype, CHANNELS_LAST)
    rest: Any = (images, *sizes), x.shape[2:], (x.strides[0], *x.strides[2:]), channels, 256
    parameters = _Parameters(pooling, *rest)
    threads = threads_for(math.prod(out.shape) * (math.prod(pooling.taps) + 4) / 4)
    launch(builder, routine(SOURCE, x.dtype), threads, parameters, x, out)
    return out
