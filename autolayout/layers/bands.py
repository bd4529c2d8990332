"""A run of convolutions, band by band, so that what passes between them stays in the cache.

A band is a few images, or a few lines of one. Lines that two bands need are computed twice, and
each pixel is the same sum as without bands.
"""

import math
from collections.abc import Iterator, Sequence

import torch

from autolayout.layers.convolution import CHANNELS_LAST, Layer
from autolayout.layers.lowering import Lowering
from autolayout.program.builder import Builder
from autolayout.program.windows import Window, sliced
from autolayout.support.strides import even_blocks

_FEWEST_LINES = 6  # With fewer, too many are computed twice.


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
                sizes=(layer.sizes[0], len(made), layer.sizes[2]),
                padding=(layer.padding[0], above, layer.padding[2]),
                residual=layer.residual and _part(layer.residual, images, made),
                out=_part(out, images, made) if layer is layers[-1] else None,
            )
            x = lowering.emit(builder, band, variant)
    return out


def _bands(layers: Sequence[Layer], cached: int) -> Iterator[tuple[range, range]]:
    """The images and the lines of the last result."""
    count, _, _, height, _ = layers[-1].shape
    floats = sum(math.prod(layer.shape[1:]) for layer in layers[:-1])
    images = even_blocks(count, cached // floats)
    lines = even_blocks(height, max(cached * height // floats, _FEWEST_LINES))
    for first in range(0, count, images):
        for top in range(0, height, lines):
            yield range(first, min(first + images, count)), range(top, min(top + lines, height))


def _lines_read(layer: Layer, made: range) -> range:
    """At least one, even for a band that lies in the padding."""
    first = made.start * layer.stride[1] - layer.padding[1]
    last = first + (len(made) - 1) * layer.stride[1] + (layer.taps[1] - 1) * layer.dilation[1]
    height = layer.x.shape[3]
    start = min(max(first, 0), height - 1)
    return range(start, min(max(last, start) + 1, height))


def _part(window: Window, images: range, lines: range) -> Window:
    return sliced(sliced(window, 0, images.start, len(images)), 3, lines.start, len(lines))
