"""A run of convolutions, band by band, so that what passes between them stays in the cache.

A band is a few images, or a few lines of one. Lines that two bands need are computed twice, and
each pixel is the same sum as without bands.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from autolayout.layers.convolution import CHANNELS_LAST, Layer
from autolayout.layers.lowering import Lowering
from autolayout.program.builder import Builder
from autolayout.program.symbolic import largest
from autolayout.program.windows import Window, sliced
from autolayout.support.strides import even_blocks

_FEWEST_LINES = 6  # With fewer, too many are computed twice.


class _Span(NamedTuple):
    """A `range` would fix sizes that are symbols."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def emit(
    builder: Builder, layers: Sequence[Layer], ways: Sequence[tuple[Lowering, int]], cached: int
) -> Window:
    """Each layer reads the result of the one before, of which its `x` has only the shape.

    Each has a lowering that writes parts, and its variant. A band may have `cached` elements.
    """
    out = builder.new(layers[-1].shape, torch.float32, CHANNELS_LAST)
    for images, lines in _bands(layers, cached):
        spans = [lines]
        for layer in reversed(layers):
            spans.insert(0, _lines_read(layer, spans[0]))
        x = _part(layers[0].x, images, spans[0])
        for layer, (lowering, variant), read, made in zip(
            layers, ways, spans, spans[1:], strict=False
        ):
            above = read.start - (made.start * layer.stride[1] - layer.padding[1])
            band = layer._replace(
                x=x,
                sizes=(layer.sizes[0], made.length, layer.sizes[2]),
                padding=(layer.padding[0], above, layer.padding[2]),
                residual=layer.residual and _part(layer.residual, images, made),
                out=_part(out, images, made) if layer is layers[-1] else None,
            )
            x = lowering.emit(builder, band, variant)
    return out


def _bands(layers: Sequence[Layer], cached: int) -> Iterator[tuple[_Span, _Span]]:
    """The images and the lines of the last result."""
    count, _, _, height, _ = layers[-1].shape
    floats = sum(math.prod(layer.shape[1:]) for layer in layers[:-1])
    images = even_blocks(count, largest([cached // floats, 1]))
    lines = even_blocks(height, largest([cached * height // floats, _FEWEST_LINES]))
    return itertools.product(_spans(count, images), _spans(height, lines))


def _spans(size: int, step: int) -> list[_Span]:
    starts = [at * step for at in range(-(-size // step))]
    return list(map(_Span, starts, [*starts[1:], size]))


def _lines_read(layer: Layer, made: _Span) -> _Span:
    """At least one, even for a band that lies in the padding."""
    first = made.start * layer.stride[1] - layer.padding[1]
    last = first + (made.length - 1) * layer.stride[1] + (layer.taps[1] - 1) * layer.dilation[1]
    height = layer.x.shape[3]
    start = min(max(first, 0), height - 1)
    return _Span(start, min(max(last, start) + 1, height))


def _part(window: Window, images: _Span, lines: _Span) -> Window:
    return sliced(sliced(window, 0, images.start, images.length), 3, lines.start, lines.length)
