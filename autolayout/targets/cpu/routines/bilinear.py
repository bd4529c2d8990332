"""Bilinear interpolation with the channels last, by `bilinear.h`."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from autolayout.layers.resampling import Bilinear
from autolayout.program.builder import Builder
from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window, channels_last, with_ones, without_ones
from autolayout.targets.cpu.routines.geometry import with_channels_inside
from autolayout.targets.cpu.routines.routine import (
    Source,
    Triple,
    lanes,
    launch,
    routine,
    threads_for,
)


class _Parameters(NamedTuple):
    pixels: Triple
    x_sizes: tuple[int, int]
    x_strides: Triple
    channels: int
    out_step: int
    scales: tuple[float, float]
    aligns_corners: int


SOURCE = Source("bilinear", _Parameters, 2)


@one_step
def _scale(size: int, wanted: int, factor: float | None, aligns_corners: bool) -> float:
    """How far apart two pixels of the result lie in the input, rounded as torch rounds it."""
    if aligns_corners:
        return float(np.float32(size - 1) / np.float32(max(wanted - 1, 1)))
    return 1 / factor if factor else float(np.float32(size) / np.float32(wanted))


def suits(layer: Bilinear) -> bool:
    return layer.x.shape[1] >= lanes(torch.float32)


def emit(builder: Builder, layer: Bilinear) -> Window:
    x, shape, factors, aligns_corners, out = layer
    x = without_ones(with_channels_inside(builder, with_ones(x, 2, 1)), 2, 1)
    out = out or builder.new(shape, x.dtype, channels_last(4))
    axes = zip(x.shape[2:], shape[2:], factors, strict=True)
    scales = tuple([_scale(*axis, aligns_corners) for axis in axes])
    sizes: Any = (
        (shape[0], *shape[2:]),
        x.shape[2:],
        (x.strides[0], *x.strides[2:]),
        shape[1],
        out.strides[3],
        scales,
    )
    parameters = _Parameters(*sizes, aligns_corners=aligns_corners)  # type: ignore[misc]
    launch(builder, routine(SOURCE, x.dtype), threads_for(math.prod(shape)), parameters, x, out)
    return out
