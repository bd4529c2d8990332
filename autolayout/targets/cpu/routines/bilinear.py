"""Bilinear interpolation with the channels last, by `bilinear.h`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.program.windows import channels_last, with_ones, without_ones
from autolayout.targets.cpu.routines.geometry import with_channels_inside
from autolayout.targets.cpu.routines.routine import Source, Triple, routine, threads_for


class _Parameters(NamedTuple):
    pixels: Triple
    x_sizes: tuple[int, int]
    x_strides: Triple
    channels: int
    scales: tuple[float, float]
    aligns_corners: int


SOURCE = Source("bilinear", _Parameters, 2)


def _scale(size: int, wanted: int, factor: float | None, aligns_corners: bool) -> float:
    """How far apart two pixels of the result lie in the input, rounded as torch rounds it."""
    if aligns_corners:
        return float(np.float32(size - 1) / np.float32(max(wanted - 1, 1)))
    return 1 / factor if factor else float(np.float32(size) / np.float32(wanted))


def emit(
    schedule: Schedule,
    x: Window,
    shape: Sequence[int],
    factors: Sequence[float | None],
    aligns_corners: bool,
) -> Window:
    """`x` has four dimensions, and a register of channels or more. `shape` is the result's."""
    x = without_ones(with_channels_inside(schedule, with_ones(x, 2, 1)), 2, 1)
    out = schedule.new(shape, channels_last(4))
    axes = zip(x.shape[2:], shape[2:], factors, strict=True)
    scales = tuple([_scale(*axis, aligns_corners) for axis in axes])
    sizes: Any = (
        (shape[0], *shape[2:]),
        x.shape[2:],
        (x.strides[0], *x.strides[2:]),
        shape[1],
        scales,
    )
    parameters = _Parameters(*sizes, aligns_corners=aligns_corners)  # type: ignore[misc]
    schedule.launch(routine(SOURCE), threads_for(math.prod(shape)), parameters, x, out)
    return out
