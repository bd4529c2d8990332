"""A product or a convolution of 1 by 1 that reads its weights where they lie, by `in_place.h`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autolayout.layers.convolution import CHANNELS_LAST, Layer, parts
from autolayout.program.builder import Builder
from autolayout.program.costs import Rates
from autolayout.program.operations import Launch
from autolayout.program.windows import Window, sliced
from autolayout.support.strides import even_blocks
from autolayout.targets.cpu.kernels.tiles import padded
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
    by_terms: int
    terms: int
    columns: Quadruple
    steps: Quadruple
    scratch_step: int


_NEEDS = "floats", "activations", "affine", "rows", "in_place"
BY_TERMS = Source("by_terms", _Parameters, 7 + _WEIGHTS, _NEEDS)
BY_COLUMNS = Source("by_columns", _Parameters, 7 + _WEIGHTS, _NEEDS)


class _Timed(Parameters):
    def seconds(self, kernel: Routine, rates: Rates) -> float:
        values = self.values
        weights, rows = sum(values.columns) * values.terms, math.prod(values.geometry.pixels)
        reading = weights * (kernel.widens or kernel.dtype).itemsize / 4 / rates.elements
        return max(weights * rows / rates.products, reading)


def _source(weight: Window) -> Source | None:
    (columns, terms, *_), (column_step, term_step, *_) = weight.shape, weight.strides
    if term_step == 1 or terms == 1:
        return BY_TERMS
    return BY_COLUMNS if column_step == 1 or columns == 1 else None


def suits(layer: Layer) -> bool:
    axes = zip(layer.sizes, layer.stride, layer.x.shape[2:], strict=True)
    is_inside = not any(layer.padding) and all((n - 1) * step < has for n, step, has in axes)
    is_product = math.prod(layer.taps) == layer.groups == 1 and not layer.is_transposed
    is_readable = all(map(_source, layer.siblings or [layer.weight]))
    return is_inside and is_product and is_readable and layer.x.shape[1] <= _MAX_RUN**2


def emit(builder: Builder, layer: Layer) -> Window:
    """Returns the result, with its channels last."""
    layer = readable(builder, layer)
    out, first = layer.out or builder.new(layer.shape, torch.float32, CHANNELS_LAST), 0
    weights = layer.siblings or [layer.weight]
    for _, group in itertools.groupby(weights, lambda x: (_source(x), x.dtype)):
        alike = list(group)
        for at in range(0, len(alike), _WEIGHTS):
            first = _launch(builder, layer, alike[at : at + _WEIGHTS], out, first)
    return out


def _launch(
    builder: Builder, layer: Layer, weights: Sequence[Window], out: Window, first: int
) -> int:
    """Makes the columns from `first` on. Returns the next one."""
    (part,), source, terms = parts(layer, out), _source(weights[0]), layer.x.shape[1]
    shape, columns = geometry(layer, part), [x.shape[0] for x in weights]
    rows, total, by_terms = math.prod(shape.pixels), sum(columns), source is BY_TERMS
    kernel = tiled(source, torch.float32).reading(weights[0].dtype).within(layer.dtype)
    threads = threads_for(max(rows, _MEMORY_ROWS) * total * terms / kernel.width / 2)
    blocks = (_by_terms if by_terms else _by_columns)(kernel, rows, columns, terms, threads)
    step = padded(blocks.sums + blocks.room + 6 * blocks.block_rows, 16)
    absent = [0] * (_WEIGHTS - len(weights))
    steps = [x.strides[not by_terms] for x in weights]
    each: Any = (*columns, *absent), (*steps, *absent), step
    values = _Parameters(shape, finish(layer.activation), blocks, by_terms, terms, *each)
    vectors = [x and sliced(x, 0, first, total) for x in layer.affine]
    results = [x and sliced(x, 1, first, total) for x in (layer.residual, out)]
    scratch = builder.new((threads * step,), kernel.dtype)
    windows = layer.x, *weights, *[None] * len(absent), *vectors, *results, scratch
    builder.emit(Launch(windows, kernel, _Timed(threads, values)))
    return first + total


def _task_columns(columns: Sequence[int], tasks: int, fewest: int, most: int, unit: int) -> int:
    """For about so many tasks in one block of rows."""
    return even_blocks(max(columns), min(max(-(-sum(columns) // tasks), fewest), most), unit)


def _by_terms(kernel: Routine, rows: int, columns: list[int], terms: int, threads: int) -> _Blocks:
    """A tile's rows and a strip's weights share the first-level cache, and a block's the second."""
    width, cached = kernel.width, 2 * cached_floats()
    if rows <= 2:
        block_rows, packed_rows, depth = rows, _TILE, even_blocks(terms, _MAX_RUN * width, width)
    else:
        # The weights come from memory once for each block of rows, so one block is best.
        depth = even_blocks(terms, 512, width)
        if rows > (most_rows := min(cached // depth, _MAX_ROWS)):
            depth, most_rows = even_blocks(terms, 768, width), 72
        block_rows = packed_rows = even_blocks(rows, most_rows, _TILE * width // 4)
    keeps_rows = packed_rows * terms <= cached
    tasks = -(-_TASKS_PER_THREAD * threads // -(-rows // block_rows))
    fewest = width if keeps_rows else min(192, -(-sum(columns) // threads))
    count = _task_columns(columns, tasks, fewest, 384, width)
    sums = count * packed_rows * (width // 4 if rows <= 2 else 1)
    room = 8 * (depth + width) + packed_rows * (padded(terms, width) if keeps_rows else depth)
    return _Blocks(block_rows, depth, count, keeps_rows, padded(sums, 16), padded(room, 16))


def _by_columns(
    kernel: Routine, rows: int, columns: list[int], terms: int, threads: int
) -> _Blocks:
    """Memory is fast only in long runs, so a few rows take many columns and few terms at a time."""
    block_rows, is_few = even_blocks(rows, _MAX_ROWS, kernel.tile.rows), rows <= 4 * _MEMORY_ROWS
    usual = 16 if rows <= 8 else 32 if rows <= 32 else 64 if is_few else 128
    depth = even_blocks(terms, max(usual, -(-terms // _MAX_RUN)), 4)
    tasks = -(-(1 if is_few else _TASKS_PER_THREAD) * threads // -(-rows // block_rows))
    count = _task_columns(columns, tasks, 1, 2048 if is_few else 256, kernel.panel)
    return _Blocks(block_rows, depth, count, False, count * block_rows, depth * kernel.panel)
