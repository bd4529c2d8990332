"""The parameters that the routines of convolutions share, and the layouts that they need."""

from typing import Any, NamedTuple

import torch

from autolayout.hardware.devices import registers
from autolayout.layers.convolution import (
    ACTIVATIONS,
    CHANNELS_LAST,
    IDENTITY,
    Layer,
    Part,
)
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.targets.cpu.routines.routine import Quadruple, Triple


class Geometry(NamedTuple):
    pixels: Quadruple  # Of the result: images, planes, lines and columns.
    x_sizes: Triple
    taps: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
    x_strides: Quadruple
    out_strides: Quadruple
    residual_strides: Quadruple


class Finish(NamedTuple):
    activation: int
    clamps: int
    is_gated: int
    low: float
    high: float


def geometry(layer: Layer, part: Part) -> Geometry:
    x, out = layer.x, part.out
    sizes: Any = _of_pixels(out.shape), x.shape[2:], part.weight.shape[3:]
    steps: Any = part.stride, part.padding, layer.dilation
    strides = [_of_pixels(window.strides) for window in (x, out, part.residual or out)]
    return Geometry(*sizes, *steps, *strides)


def finish(layer: Layer) -> Finish:
    activation = layer.activation
    clamps = activation.name == "clamp" and activation != IDENTITY
    return Finish(ACTIVATIONS.index(activation.name), clamps, layer.is_gated, *activation[1:])


def _of_pixels(numbers: tuple[int, ...]) -> Any:
    return numbers[0], *numbers[2:]


def with_channels_inside(builder: Builder, window: Window) -> Window:
    """And in float32."""
    if window.shape[1] == 1 or window.strides[1] == 1:
        return builder.widened(window)
    return builder.laid_out(window, CHANNELS_LAST, torch.float32)


def readable(builder: Builder, layer: Layer, x: Window | None = None) -> Layer:
    """The layer as routines read it: all but the weight in float32, with the channels innermost.

    `x` is an input that the routine has prepared itself.
    """
    bias, scale, shift = (v and builder.laid_out(v, (0,), torch.float32) for v in layer.affine)
    return layer._replace(
        x=x or with_channels_inside(builder, layer.x),
        bias=bias,
        scale=scale,
        shift=shift,
        residual=layer.residual and with_channels_inside(builder, layer.residual),
    )


def cached_floats() -> int:
    """About a quarter of the second-level cache, which CPUs with wider registers have more of."""
    return 1024 * max(registers()[1], 32)
