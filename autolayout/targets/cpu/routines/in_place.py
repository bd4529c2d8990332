"""A product or a convolution of 1 by 1 that reads its weights where they lie, by `in_place.h`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autolayout.layers.convolution import CHANNELS_LAST, IN_16_BITS, Layer, parts
from autolayout.program.builder import Builder
from autolayout.program.costs import Rates
from autolayout.program.operations import Launch
from autolayout.program.windows import Window, sliced
from autolayout.support.strides import even_blocks
from autolayout.targets.cpu.kernels.tiles import padded
from autolayout.targets.cpu.routines import pairs
from autolayout.targets.cpu.routines.geometry import (
    Finish,
    Geometry,
    cached_floats,
    finish,
    geometry,
    readable,
)
from autolayout.targets.cpu.routines.routine import (
    Parameters,
    Quadruple,
    Routine,
    Source,
    threads_for,
    tiled,
)

_WEIGHTS, _TILE = 4, 3  # As in the headers.
_MAX_RUN = 256  # Terms, or blocks of them, that are added in a row. A longer sum would drift.
_TASKS_PER_THREAD = 4
_MEMORY_ROWS = 12  # With fewer rows, a product waits for its weights.
_MAX_ROWS = 256
_MAX_DOT_ROWS = 64  # More repay the transposing of weights into panels.
_PANEL_FLOATS = 8192  # Most of the first-level cache.


class _Blocks(NamedTuple):
    block_rows: int
    block_terms: int
    task_columns: int
    keeps_rows: int  # A thread packs the rows once for all its tasks.
    sums: int  # The floats of the two parts of a thread's memory.
    room: int


class _Parameters(NamedTuple):
    geometry: Geometry
    finish: Finish
    blocks: _Blocks
    by_terms: int  # Each column's terms are adjacent. Else each term's columns are.
    by_dots: int
    terms: int
    columns: Quadruple
    steps: Quadruple
    scratch_step: int


_NEEDS = (
    "floats",
    "activations",
    "affine",
    "results",
    "rows",
    "in_place_task",
    "by_dots",
    "by_panels",
)
SOURCE = Source("in_place", _Parameters, 7 + _WEIGHTS, _NEEDS)


class _Timed(Parameters):
    def seconds(self, kernel: Routine, rates: Rates) -> float:
        values = self.values
        weights, rows = sum(values.columns) * values.terms, math.prod(values.geometry.pixels)
        reading = weights * (kernel.widens or kernel.dtype).itemsize / 4 / rates.elements
        return max(weights * rows / rates.products, reading)


def _lies_by_terms(weight: Window) -> bool:
    return weight.strides[1] == 1 or weight.shape[1] == 1


def _is_readable(weight: Window) -> bool:
    return _lies_by_terms(weight) or weight.strides[0] == 1 or weight.shape[0] == 1


def suits(layer: Layer) -> bool:
    axes = zip(layer.sizes, layer.stride, layer.x.shape[2:], strict=True)
    is_inside = not any(layer.padding) and all((n - 1) * step < has for n, step, has in axes)
    is_product = math.prod(layer.taps) == layer.groups == 1 and not layer.is_transposed
    is_readable = all(map(_is_readable, layer.siblings or [layer.weight]))
    return is_inside and is_product and is_readable and layer.x.shape[1] <= _MAX_RUN**2


def variants(builder: Builder, layer: Layer) -> list[int]:
    return [0, *[IN_16_BITS] * pairs.suit(layer.dtype)] * suits(layer)


def emit(builder: Builder, layer: Layer, variant: int) -> Window:
    """Returns the result, with its channels last."""
    layer = readable(builder, layer)
    out, first = layer.out or builder.new(layer.shape, torch.float32, CHANNELS_LAST), 0
    kernel = tiled(SOURCE, torch.float32, size=pairs.size(layer.dtype, variant)).within(layer.dtype)
    weights = layer.siblings or [layer.weight]
    for (_, dtype), group in itertools.groupby(weights, lambda x: (_lies_by_terms(x), x.dtype)):
        alike = list(group)
        for at in range(0, len(alike), _WEIGHTS):
            some = alike[at : at + _WEIGHTS]
            first = _launch(builder, kernel.reading(dtype), layer, some, out, first)
    return out


def _launch(
    builder: Builder,
    kernel: Routine,
    layer: Layer,
    weights: Sequence[Window],
    out: Window,
    first: int,
) -> int:
    """Makes the columns from `first` on. Returns the next one."""
    (part,), by_terms, terms = parts(layer, out), _lies_by_terms(weights[0]), layer.x.shape[1]
    shape, columns = geometry(layer, part), [x.shape[0] for x in weights]
    rows, total = math.prod(shape.pixels), sum(columns)
    threads = threads_for(max(rows, _MEMORY_ROWS) * total * terms / kernel.width / 2)
    if by_dots := by_terms and rows <= _MAX_DOT_ROWS and not kernel.size:
        blocks = _by_dots(kernel, rows, columns, terms, threads)
    else:
        blocks = _by_panels(kernel, rows, columns, terms, threads, by_terms)
    step = padded(blocks.sums + blocks.room + 6 * blocks.block_rows, 16)
    absent = [0] * (_WEIGHTS - len(weights))
    steps = [x.strides[not by_terms] for x in weights]
    each: Any = by_terms, by_dots, terms, (*columns, *absent), (*steps, *absent), step
    values = _Parameters(shape, finish(layer.activation), blocks, *each)
    vectors = [x and sliced(x, 0, first, total) for x in layer.affine]
    results = [x and sliced(x, 1, first, total) for x in (layer.residual, out)]
    scratch = builder.new((threads * step,), kernel.dtype)
    windows = layer.x, *weights, *[None] * len(absent), *vectors, *results, scratch
    builder.emit(Launch(windows, kernel, _Timed(threads, values)))
    return first + total


def _task_columns(columns: Sequence[int], tasks: int, fewest: int, most: int, unit: int) -> int:
    """For about so many tasks in one block of rows."""
    return even_blocks(max(columns), min(max(-(-sum(columns) // tasks), fewest), most), unit)


def _by_dots(kernel: Routine, rows: int, columns: list[int], terms: int, threads: int) -> _Blocks:
    """A tile's rows and a strip's weights share the first-level cache, and all rows the second."""
    width = kernel.width
    if rows <= 2:
        block_rows, packed_rows, depth = rows, _TILE, even_blocks(terms, _MAX_RUN * width, width)
    else:
        block_rows = packed_rows = padded(rows, _TILE * width // 4)
        depth = even_blocks(terms, 512, width)
    keeps_rows = packed_rows * terms <= 2 * cached_floats()
    fewest = width if keeps_rows else min(192, -(-sum(columns) // threads))
    count = _task_columns(columns, _TASKS_PER_THREAD * threads, fewest, 384, width)
    sums = count * packed_rows * (width // 4 if rows <= 2 else 1)
    room = 8 * (depth + width) + packed_rows * (padded(terms, width) if keeps_rows else depth)
    return _Blocks(block_rows, depth, count, keeps_rows, padded(sums, 16), padded(room, 16))


def _by_panels(
    kernel: Routine, rows: int, columns: list[int], terms: int, threads: int, by_terms: bool
) -> _Blocks:
    """Memory is fast only in long runs. If they are columns, a few rows take many and few terms."""
    block_rows, lane = even_blocks(rows, _MAX_ROWS, kernel.tile.rows), kernel.size or 1
    is_few = rows <= 4 * _MEMORY_ROWS and not by_terms
    usual = _MAX_RUN if kernel.size else min(_PANEL_FLOATS // kernel.panel, _MAX_RUN)
    if is_few:
        usual = 16 if rows <= 8 else 32 if rows <= 32 else 64
    unit = lane * (kernel.width if by_terms or kernel.size else 4)
    depth = even_blocks(terms, max(lane * usual, -(-terms // _MAX_RUN)), unit)
    tasks = -(-(1 if is_few else _TASKS_PER_THREAD) * threads // -(-rows // block_rows))
    count = _task_columns(columns, tasks, 1, 2048 if is_few else 256, kernel.panel)
    rounded = padded(2 * block_rows, 16) + block_rows * depth // 2 if kernel.size else 0
    room = depth // lane * kernel.panel + rounded
    return _Blocks(block_rows, depth, count, False, count * block_rows, padded(room, 16))
