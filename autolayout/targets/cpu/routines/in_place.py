"""A product or a convolution of 1 by 1 that reads its weights where they lie, by `in_place.h`."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from autolayout.layers.convolution import CHANNELS_LAST, IN_16_BITS, Layer, parts
from autolayout.program.builder import Builder
from autolayout.program.costs import Rates
from autolayout.program.operations import Launch
from autolayout.program.symbolic import largest
from autolayout.program.windows import Window, sliced
from autolayout.targets.cpu.kernels.tiles import padded
from autolayout.targets.cpu.routines import pairs
from autolayout.targets.cpu.routines.geometry import (
    Finish,
    Geometry,
    finish,
    geometry,
    readable,
)
from autolayout.targets.cpu.routines.in_place_blocks import (
    MAX_RUN,
    MEMORY_ROWS,
    Blocks,
    Way,
    blocks_for,
)
from autolayout.targets.cpu.routines.routine import (
    Parameters,
    Quadruple,
    Routine,
    Source,
    threads_for,
    tiled,
)

_WEIGHTS = 4  # As in the header.


class _Parameters(NamedTuple):
    geometry: Geometry
    finish: Finish
    blocks: Blocks
    by_terms: int  # Each column's terms are adjacent. Else each term's columns are.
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
    "by_streams",
    "by_dots",
    "by_panels",
)
SOURCE = Source("in_place", _Parameters, 7 + _WEIGHTS, _NEEDS)


class _Timed(Parameters):
    def seconds(self, kernel: Routine, rates: Rates) -> float:
        values, share = self.values, self.threads / rates.threads
        weights, rows = sum(values.columns) * values.terms, math.prod(values.geometry.pixels)
        unit = kernel.panel // 2 if values.blocks.way == Way.BY_PANELS else kernel.width
        columns = padded(values.columns[0], unit)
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
    return is_inside and is_product and is_readable and layer.x.shape[1] <= MAX_RUN**2


def variants(builder: Builder, layer: Layer) -> list[int]:
    return [0, *[IN_16_BITS] * (pairs.suit(layer.dtype) and _has_many_rows(layer))] * suits(layer)


def _has_many_rows(layer: Layer) -> bool:
    """With a few, only the reading of the weights takes time, so pairs would round for nothing."""
    return math.prod(layer.shape) // layer.columns > 8


def kernel_for(dtype: torch.dtype, variant: int) -> Routine:
    """For a layer whose plain call has this dtype."""
    return tiled(SOURCE, torch.float32, size=pairs.size(dtype, variant))


def emit(builder: Builder, layer: Layer, variant: int) -> Window:
    """Returns the result, with its channels last."""
    variant = variant if variant and _has_many_rows(layer) else 0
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
            threads = threads_for(largest([rows, MEMORY_ROWS]) * total * terms / kernel.width / 2)
            builder.emit(launch_of(kernel, some, threads, lambda n: builder.new((n,), out.dtype)))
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
    blocks = blocks_for(kernel, rows, tuple(columns), terms, threads, by_terms)
    step = padded(blocks.sums + blocks.room + 6 * blocks.block_rows, 16)
    absent = [0] * (_WEIGHTS - len(weights))
    steps = [x.strides[not by_terms] for x in weights]
    each: Any = by_terms, terms, (*columns, *absent), (*steps, *absent), step
    values = _Parameters(shape, finish(layer), blocks, *each)
    others = *layer.affine, layer.residual, layer.out, scratch(threads * step)
    windows = layer.x, *weights, *[None] * len(absent), *others
    return Launch(windows, kernel, _Timed(threads, values))
