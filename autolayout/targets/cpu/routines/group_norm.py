"""Group norm with the channels last, by `group_norm.h`."""

import math
from typing import NamedTuple

import torch

from autolayout.layers.transformers import GroupNorm
from autolayout.program.builder import Builder
from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window, channels_last
from autolayout.targets.cpu.routines.routine import Source, lanes, launch, routine, threads_for

_MAX_CHANNELS = 1024  # Of a task, as in the header.


class _Parameters(NamedTuple):
    images: int
    pixels: int
    channels: int
    group_channels: int
    block_channels: int
    eps: float


SOURCE = Source("group_norm", _Parameters, 4, ("floats",))


def suits(layer: GroupNorm) -> bool:
    x = layer.x
    fits = lanes(torch.float32) <= x.shape[1] <= _MAX_CHANNELS * layer.groups
    return fits and x.strides[1] == 1


def emit(builder: Builder, layer: GroupNorm) -> Window:
    (images, channels, *sizes), order = layer.x.shape, channels_last(len(layer.x.shape))
    x, each = builder.laid_out(layer.x, order, torch.float32), channels // layer.groups
    vectors = [y and builder.laid_out(y, (0,), x.dtype) for y in (layer.weight, layer.bias)]
    out, kernel = builder.new(x.shape, x.dtype, order), routine(SOURCE, x.dtype)
    threads = threads_for(math.prod(x.shape))
    block = _block_channels(channels, each, -(-threads // images), kernel.width)
    parameters = _Parameters(images, math.prod(sizes), channels, each, block, layer.eps)
    launch(builder, kernel, threads, parameters, x, *vectors, out)
    return out


@one_step
def _block_channels(channels: int, each: int, tasks: int, width: int) -> int:
    """Whole groups, and if there is room whole registers, so that threads share no cache line.

    >>> _block_channels(320, 10, 2, 16), _block_channels(32, 4, 2, 16)
    (160, 16)
    """
    wanted, unit = min(_MAX_CHANNELS, channels // tasks), math.lcm(each, width)
    unit = unit if unit <= wanted else each
    return max(wanted // unit, 1) * unit
