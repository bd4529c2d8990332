"""A convolution with long rows of taps and few channels, by `long_filter.h`.

It sums directly. An FFT would be faster, but would spread its rounding errors into silence.
"""

import math
from typing import NamedTuple

import torch

from autolayout.layers.convolution import Layer
from autolayout.layers.epilogue import finished
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.targets.cpu.routines import chain
from autolayout.targets.cpu.routines.routine import (
    Quadruple,
    Source,
    Triple,
    launch,
    routine,
    threads_for,
)

_FEWEST_TAPS, _FEWEST_PIXELS = 15, 128  # Of a row, and of a line.
_MOST_COLUMNS = 8  # Of a group. More fill the registers of a product.


class _Parameters(NamedTuple):
    images: int
    columns: int
    group_columns: int
    channels: int  # Of a group.
    sizes: Triple
    taps: Triple
    x_strides: Quadruple  # The last two are from one line of the result to the next.
    tap_steps: tuple[int, int]


SOURCE = Source("long_filter", _Parameters, 4, ("floats",))


def suits(layer: Layer) -> bool:
    if layer.taps[2] < _FEWEST_TAPS or layer.is_transposed or layer.dtype != torch.float32:
        return False
    is_plain = layer.stride[2] == layer.dilation[2] == 1 and layer.sizes[2] >= _FEWEST_PIXELS
    return is_plain and layer.columns <= _MOST_COLUMNS * layer.groups


def emit(builder: Builder, layer: Layer) -> Window:
    """Returns the result, which is contiguous."""
    kernel, in_order = routine(SOURCE, torch.float32), tuple(range(5))
    margins = [(zeros, zeros) for zeros in layer.padding]
    margins[2] = margins[2][0], margins[2][1] + (16 if kernel.width == 16 else 8) * kernel.width
    x = builder.padded(layer.x, margins, in_order)
    weight = builder.laid_out(layer.weight, in_order, torch.float32)
    bias = layer.bias and builder.laid_out(layer.bias, (0,), torch.float32)
    out, (*outer, down, right, _) = builder.new(layer.shape, torch.float32), x.strides
    parameters = _Parameters(
        layer.shape[0],
        layer.columns,
        layer.columns // layer.groups,
        weight.shape[1],
        layer.sizes,  # type: ignore[arg-type]
        layer.taps,  # type: ignore[arg-type]
        (outer[0], outer[1], down * layer.stride[0], right * layer.stride[1]),
        (down * layer.dilation[0], right * layer.dilation[1]),
    )
    threads = threads_for(math.prod(out.shape) * math.prod(weight.shape[1:]) / kernel.width)
    launch(builder, kernel, threads, parameters, x, weight, bias, out)
    return finished(builder, layer, out, lambda steps: chain.emit(builder, steps))
