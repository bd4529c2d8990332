"""A run of convolutions, band by band, so that what passes between them stays in the cache.

A band is a few images, or a few lines of one. Lines that two bands need are computed twice, and
each pixel is the same sum as without bands.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from autolayout.layers.convolution import CHANNELS_LAST, Layer
from autolayout.layers.lowering import Lowering
from autolayout.program.builder import Builder
from autolayout.program.symbolic import largest
from autolayout.program.windows import Window, sliced

_FEWEST_LINES = 6  # With fewer, too many are computed twice.


class _Span(NamedTuple):
    """A `range` would fix sizes that are symbols."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def emit(
    builder: Builder,
    layers: Sequence[Layer],
    ways: Sequence[tuple[Lowering, int]],
    floats: int,
    cached: int,
) -> Window:
    """Each layer reads the result of the one before, of which its `x` has only the shape.

    Each has a lowering that writes parts, and its variant. About so many `floats` pass between them
    for each image, of which a band may have `cached`.
    """
    out = builder.new(layers[-1].shape, torch.float32, CHANNELS_LAST)
    for images, lines in _bands(layers[-1], floats, cached):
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


def _bands(last: Layer, floats: int, cached: int) -> Iterator[tuple[_Span, _Span]]:
    """The images and the lines of the last result."""
    count, _, _, height, _ = last.shape
    groups = -(-count // largest([cached // largest([floats, 1]), 1]))
    bands = min(-(-floats // cached), height // _FEWEST_LINES)
    return itertools.product(_spans(count, groups), _spans(height, max(bands, 1)))


def _spans(size: int, count: int) -> list[_Span]:
    count = operator.index(count)
    return list(
        itertools.starmap(_Span, itertools.pairwise(at * size // count for at in range(count + 1)))
    )


def _lines_read(layer: Layer, made: _Span) -> _Span:
    """At least one, even for a band that lies in the padding."""
    first = made.start * layer.stride[1] - layer.padding[1]
    last = first + (made.length - 1) * layer.stride[1] + (layer.taps[1] - 1) * layer.dilation[1]
    height = layer.x.shape[3]
    start = min(max(first, 0), height - 1)
    return _Span(start, min(max(last, start) + 1, height))


def _part(window: Window, images: _Span, lines: _Span) -> Window:
    return sliced(sliced(window, 0, images.start, images.length), 3, lines.start, lines.length)
