"""Convolutions of 3 by 3 by Winograd's algorithm, and the gradient of their weights."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch

from autolayout.layers.convolution import CHANNELS_LAST, Layer, WeightGradient, has_parts, parts
from autolayout.program.builder import Builder
from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window, sliced, viewed
from autolayout.support.strides import even_blocks
from autolayout.targets.cpu.kernels.tiles import padded
from autolayout.targets.cpu.routines.geometry import (
    Finish,
    Geometry,
    finish,
    geometry,
    readable,
    with_channels_inside,
)
from autolayout.targets.cpu.routines.routine import (
    Quadruple,
    Source,
    lanes,
    launch,
    threads_for,
    tiled,
)

_BLOCK_TILES = 24
_MAX_TILES = 64  # As in the header. Twice `_BLOCK_TILES` must fit, rounded up to whole rows.
_LIST_FLOATS = padded(4 + 8 * _MAX_TILES, 16)  # What its `Block` takes.
_TASK_COLUMNS = 64
_SPARE = 16  # Floats after each element's matrix, as in the headers.
_GRADIENT_TILES, _GRADIENT_CHANNELS = 48, 96

_WeightStrides = tuple[int, int, int, int, int]  # For the column, the channel and three taps.


class _Parameters(NamedTuple):
    geometry: Geometry
    finish: Finish
    columns: int
    channels: int
    planes: int
    plane_stride: int
    plane_dilation: int
    strides: _WeightStrides
    groups: int
    group_steps: tuple[int, int]  # In the transformed weights, and in the plain ones.
    block_tiles: int
    task_panels: int
    row_step: int
    scratch_step: int


class _WeightParameters(NamedTuple):
    columns: int
    channels: int
    planes: int
    strides: _WeightStrides


class _GradientParameters(NamedTuple):
    geometry: Geometry
    y_strides: Quadruple
    columns: int
    channels: int
    parts: int
    block_tiles: int
    block_channels: int
    block_columns: int
    row_step: int
    scratch_step: int
    pixel_step: int  # It comes to each pixel of y once, in a scattered order.
    line_step: tuple[int, int]  # Likewise for the lines of x, in images and lines.
    least_share: float  # A result's own terms must add up to this much of what its transform takes.


SOURCE = Source(
    "winograd", _Parameters, 9, ("floats", "activations", "affine", "transforms", "winograd_tiles")
)
WEIGHTS = Source("winograd_weights", _WeightParameters, 3, ("floats", "transforms"))
GRADIENT = Source(
    "winograd_gradient", _GradientParameters, 6, ("floats", "transforms", "winograd_terms")
)


def suits(layer: Layer) -> bool:
    is_square = layer.taps[1:] == (3, 3) and layer.stride[1:] == layer.dilation[1:] == (1, 1)
    is_whole = not layer.is_transposed or (layer.stride[0] == 1 and has_parts(layer))
    return is_square and is_whole and layer.x.shape[1] >= layer.groups * lanes(torch.float32)


def sizes(builder: Builder, layer: Layer) -> list[int]:
    """Of a tile of the result."""
    return [4, 2] * suits(layer)


def count_tiles(shape: Geometry, size: int) -> int:
    images, planes, lines, columns = shape.pixels
    return images * planes * -(-lines // size) * -(-columns // size)


def _transform(size: int, builder: Builder, weight: Window) -> Window:
    groups, columns, channels, planes, _, _ = weight.shape
    kernel = tiled(WEIGHTS, torch.float32, columns, size).reading(weight.dtype)
    depth = planes * channels
    filters = padded(columns, kernel.panel) * depth
    length = padded((size + 2) ** 2 * (filters + _SPARE) + depth + 1, 16)
    packed = builder.new((groups, length), kernel.dtype)
    parameters = _WeightParameters(columns, channels, planes, weight.strides[1:])  # type: ignore[arg-type]
    extremes = builder.new((2 * filters,), kernel.dtype)
    for group in range(groups):
        own = (sliced(x, 0, group, 1) for x in (weight, packed))
        launch(builder, kernel, threads_for(length), parameters, *own, extremes)
    return packed


def emit(builder: Builder, layer: Layer, size: int) -> Window:
    """Returns the result, with its channels last."""
    layer, out = readable(builder, layer), builder.new(layer.shape, torch.float32, CHANNELS_LAST)
    (part,) = parts(layer, out)
    groups, columns, channels, planes, _, _ = part.weight.shape
    kernel = tiled(SOURCE, out.dtype, columns, size).reading(part.weight.dtype).within(layer.dtype)
    shape = geometry(layer, part)
    key = "winograd", size, kernel.panel
    weights = builder.derived(part.weight, key, functools.partial(_transform, size))
    tiles, elements = count_tiles(shape, size), (size + 2) ** 2
    threads = threads_for(groups * tiles * elements * planes * channels * columns / kernel.width)
    # Large weights come from memory once for each block, so their blocks are larger.
    block_tiles = even_blocks(
        tiles, _BLOCK_TILES * (1 + (channels * columns > 128**2)), kernel.tile.rows
    )
    panels = -(-columns // kernel.panel)
    task_panels = _task_panels(
        panels, kernel.panel, -(-threads // (groups * -(-tiles // block_tiles)))
    )
    row_step = padded(planes * channels, 16) | 16  # Odd in cache lines, so rows do not collide.
    per_element = block_tiles * (row_step + task_panels * kernel.panel) + 2 * _SPARE
    # Last come a pixel of zeros, and room for either a tile's energies or a tap's panel.
    last = (1 + max(4 * planes, kernel.panel)) * padded(channels, 16)
    step = _LIST_FLOATS + elements * per_element + last
    along_planes = planes, part.stride[0], layer.dilation[0]
    strides: Any = part.weight.strides[1:]
    blocks: Any = (
        groups,
        (weights.strides[0], part.weight.strides[0]),
        block_tiles,
        task_panels,
        row_step,
        step,
    )
    parameters = _Parameters(
        shape, finish(layer), columns, channels, *along_planes, strides, *blocks
    )
    pointers = (
        layer.x,
        weights,
        part.weight,
        *layer.affine,
        part.residual,
        out,
        builder.new((threads * step,), kernel.dtype),
    )
    launch(builder, kernel, threads, parameters, *pointers)
    return out


@one_step
def _task_panels(panels: int, panel: int, runs: int) -> int:
    return even_blocks(panels, min(_TASK_COLUMNS // panel, -(-panels // runs)))


def suits_gradient(gradient: WeightGradient) -> bool:
    layer = gradient.layer
    is_flat = layer.x.shape[2] == layer.taps[0] == layer.sizes[0] == 1 and not layer.is_transposed
    is_usual = layer.groups == 1 and layer.columns % lanes(layer.x.dtype) == 0
    return suits(layer) and is_flat and is_usual


def emit_gradient(builder: Builder, gradient: WeightGradient) -> Window:
    layer, y = readable(builder, gradient.layer), with_channels_inside(builder, gradient.y)
    (part,) = parts(layer, y)
    columns, channels = layer.weight.shape[:2]
    kernel, shape = tiled(GRADIENT, y.dtype, columns, 4), geometry(layer, part)
    tiles = count_tiles(shape, 4)
    threads = threads_for(tiles * 36 * channels * columns / kernel.width)
    block_channels = even_blocks(channels, _GRADIENT_CHANNELS, kernel.width)
    while 0 < channels % block_channels < kernel.width:  # The last block needs a whole register.
        block_channels += kernel.width
    block_columns = even_blocks(columns, _TASK_COLUMNS, kernel.panel)
    tasks = -(-channels // block_channels) * -(-columns // block_columns)
    count = 1 if tasks >= 4 * threads else min(threads // math.gcd(threads, tasks), tiles)
    block_tiles = even_blocks(-(-tiles // count), _GRADIENT_TILES)
    row_step = padded(padded(block_channels, kernel.tile.rows), 16) | 16
    per_element = block_tiles * (row_step + block_columns) + row_step * block_columns + 3 * _SPARE
    step = padded(36 * per_element + 3 * max(row_step, block_columns), 16)
    blocks = count, block_tiles, block_channels, block_columns, row_step, step
    images, _, _, height, _ = layer.x.shape
    pixels, line_step = math.prod(shape.pixels), divmod(_scattering_step(images * height), height)
    # The proof takes about this share times the root of the pixels, so many can afford a large one.
    least_share = min(max(math.sqrt(pixels) / 2**15, 2**-9), 2**-6)
    proof = _scattering_step(pixels), line_step, least_share
    parameters = _GradientParameters(shape, shape.out_strides, columns, channels, *blocks, *proof)
    sums = total = builder.new((count, channels * 9 * columns), y.dtype)
    bounds = None
    if count > 1:
        bounds = builder.new((count, channels * columns), y.dtype)
        total = builder.new(sums.shape[1:], y.dtype)
    pointers = layer.x, y, sums, bounds, total, builder.new((threads * step,), kernel.dtype)
    launch(builder, kernel, threads, parameters, *pointers)
    return viewed(total, layer.weight.shape, (1, 9 * columns, 0, 3 * columns, columns))


def _scattering_step(count: int) -> int:
    """A step that comes to each of `count` places once, and to each region early.

    >>> [turn * _scattering_step(8) % 8 for turn in range(8)]
    [0, 3, 6, 1, 4, 7, 2, 5]
    """
    return next(n for n in itertools.count(int(0.382 * count)) if math.gcd(n, count) == 1) % count
