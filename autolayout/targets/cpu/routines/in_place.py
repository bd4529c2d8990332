"""A product or a convolution of 1 by 1 that reads its weights where they lie, by `in_place.h`."""

import itertools
import math
from collections.abc import Callable, Sequence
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
MEMORY_ROWS = 12  # With fewer rows, a product waits for its weights.
_MAX_ROWS = _TASK_COLUMNS = 256  # The sums of a task stay in the second-level cache.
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
        values, share = self.values, self.threads / rates.threads
        weights, rows = sum(values.columns) * values.terms, math.prod(values.geometry.pixels)
        columns = padded(values.columns[0], kernel.width if values.by_dots else kernel.panel // 2)
        products = columns * (values.terms + 4) * (rows + 4) / (kernel.size or 1)
        reading = weights * (kernel.widens or kernel.dtype).itemsize / 4 / rates.elements
        return max(products / rates.products / share, reading)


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


def kernel_for(dtype: torch.dtype, variant: int) -> Routine:
    """For a layer whose plain call has this dtype."""
    return tiled(SOURCE, torch.float32, size=pairs.size(dtype, variant))


def emit(builder: Builder, layer: Layer, variant: int) -> Window:
    """Returns the result, with its channels last."""
    layer, kernel = readable(builder, layer), kernel_for(layer.dtype, variant).within(layer.dtype)
    out, first = layer.out or builder.new(layer.shape, torch.float32, CHANNELS_LAST), 0
    rows, terms = math.prod(layer.shape) // layer.columns, layer.x.shape[1]
    kinds = itertools.groupby(
        layer.siblings or [layer.weight], lambda x: (_lies_by_terms(x), x.dtype)
    )
    for alike in [list(group) for _, group in kinds]:
        for at in range(0, len(alike), _WEIGHTS):
            weights = tuple(alike[at : at + _WEIGHTS])
            total = sum(x.shape[0] for x in weights)
            bias, scale, shift = (x and sliced(x, 0, first, total) for x in layer.affine)
            residual, made = (x and sliced(x, 1, first, total) for x in (layer.residual, out))
            some = layer._replace(
                bias=bias, scale=scale, shift=shift, residual=residual, out=made, siblings=weights
            )
            threads = threads_for(max(rows, MEMORY_ROWS) * total * terms / kernel.width / 2)
            builder.emit(
                launch_of(kernel, some, threads, lambda n: builder.new((n,), torch.float32))
            )
            first += total
    return out


def launch_of(
    kernel: Routine, layer: Layer, threads: int, scratch: Callable[[int], Window]
) -> Launch:
    """For a layer that has its `out`, and at most four weights that lie alike.

    `scratch` gives a buffer of so many floats.
    """
    assert layer.out is not None
    weights, terms = layer.siblings or (layer.weight,), layer.x.shape[1]
    kernel, by_terms = kernel.reading(weights[0].dtype), _lies_by_terms(weights[0])
    shape, columns = geometry(layer, *parts(layer, layer.out)), [x.shape[0] for x in weights]
    rows = math.prod(shape.pixels)
    if by_dots := by_terms and rows <= _MAX_DOT_ROWS and not kernel.size:
        blocks = _by_dots(kernel, rows, columns, terms, threads)
    else:
        blocks = _by_panels(kernel, rows, columns, terms, threads, by_terms)
    step = padded(blocks.sums + blocks.room + 6 * blocks.block_rows, 16)
    absent = [0] * (_WEIGHTS - len(weights))
    steps = [x.strides[not by_terms] for x in weights]
    each: Any = by_terms, by_dots, terms, (*columns, *absent), (*steps, *absent), step
    values = _Parameters(shape, finish(layer.activation), blocks, *each)
    others = *layer.affine, layer.residual, layer.out, scratch(threads * step)
    windows = layer.x, *weights, *[None] * len(absent), *others
    return Launch(windows, kernel, _Timed(threads, values))


def _task_columns(columns: Sequence[int], tasks: int, fewest: int, most: int, unit: int) -> int:
    """For about so many tasks in one block of rows."""
    return even_blocks(max(columns), min(max(-(-sum(columns) // tasks), fewest), most), unit)


def _balanced_columns(columns: Sequence[int], row_blocks: int, threads: int, panel: int) -> int:
    """Those of a task with which the last thread ends first. Each task reads its rows again.

    >>> _balanced_columns([640], 1, 2, 64), _balanced_columns([1536], 4, 2, 64)
    (64, 256)
    """

    def time(count: int) -> int:
        tasks = row_blocks * sum(-(-each // count) for each in columns)
        each = min(count, max(columns))
        return (
            -(-tasks // threads) * (each + 8) + each // 4
        )  # A thread may be slower than the rest.

    return min(range(panel, _TASK_COLUMNS + 1, panel), key=time)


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
    is_few = rows <= 4 * MEMORY_ROWS and not by_terms
    usual = _MAX_RUN if kernel.size else min(_PANEL_FLOATS // kernel.panel, _MAX_RUN)
    if is_few:
        usual = 16 if rows <= 8 else 32 if rows <= 32 else 64
    unit = lane * (kernel.width if by_terms or kernel.size else 4)
    depth = even_blocks(terms, max(lane * usual, -(-terms // _MAX_RUN)), unit)
    if is_few:
        count = _task_columns(columns, threads, 1, 2048, kernel.panel)
    else:
        count = _balanced_columns(columns, -(-rows // block_rows), threads, kernel.panel)
    rounded = padded(2 * block_rows, 16) + block_rows * depth // 2 if kernel.size else 0
    room = depth // lane * kernel.panel + rounded
    return _Blocks(block_rows, depth, count, False, count * block_rows, padded(room, 16))
