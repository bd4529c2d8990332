"""The rows of an embedding, and those that are written to a cache, by `lookup.h`."""

import math
from typing import Any, NamedTuple

import torch

from autolayout.layers.transformers import Lookup, Scatter
from autolayout.program.builder import Builder
from autolayout.program.windows import Window, broadcast, compact, merged
from autolayout.targets.cpu.routines.routine import Source, Triple, launch, routine, threads_for

_TASK_BYTES = 32768


class _Parameters(NamedTuple):
    sizes: Triple
    source: Triple
    target: Triple
    bytes: int  # Of a row.
    limit: int  # Of an index.
    scatters: int
    block_rows: int


SOURCE = Source("lookup", _Parameters, 3)


def suits(layer: Lookup) -> bool:
    return layer.table.strides[1] == 1


def emit(builder: Builder, layer: Lookup) -> Window:
    """Where the indices are expanded, so is the result."""
    table, indices = layer.table, compact(layer.indices)
    indices = builder.laid_out(indices, tuple(range(len(indices.shape))))
    count, (rows, columns), size = math.prod(indices.shape), table.shape, table.dtype.itemsize
    out, nbytes = builder.new((*indices.shape, columns), table.dtype), columns * size
    steps = (0, 0, table.strides[0] * size), (0, 0, nbytes)
    parameters = _Parameters((1, 1, count), *steps, nbytes, rows, False, -(-_TASK_BYTES // nbytes))
    kernel, threads = routine(SOURCE, torch.float32), threads_for(count * (columns + 64))
    launch(builder, kernel, threads, parameters, table, indices, out)
    return broadcast(out, (*layer.indices.shape, columns))


def _around(layer: Scatter) -> list[list[tuple[int, ...]]]:
    """The merged dimensions before the rows, and those within them."""
    pair, rank = (layer.value, layer.target), len(layer.value.shape)
    return [merged(pair, dims) for dims in (range(layer.dim), range(layer.dim + 1, rank))]


def suits_scatter(layer: Scatter) -> bool:
    outer, inner = _around(layer)
    is_run = len(inner) <= 1 and all(dim[1:] == (1, 1) for dim in inner)
    return len(outer) <= 2 and is_run and layer.target.dtype.itemsize > 1


def emit_scatter(builder: Builder, layer: Scatter) -> Window:
    """One task has all the rows, so that the last of equal indices wins."""
    (target, dim, value, indices), (outer, inner) = layer, _around(layer)
    rows = value.shape[dim], value.strides[dim], target.strides[dim]
    sizes, *strides = zip(*[(1, 0, 0)] * (2 - len(outer)), *outer, rows, strict=True)
    size = target.dtype.itemsize
    steps: Any = [tuple([stride * size for stride in each]) for each in strides]
    numbers: Any = *steps, (inner[0][0] if inner else 1) * size, target.shape[dim], True, rows[0]
    kernel, threads = routine(SOURCE, torch.float32), threads_for(math.prod(value.shape) // 4)
    windows = value, builder.laid_out(indices, (0,)), target
    launch(builder, kernel, threads, _Parameters(sizes, *numbers), *windows)
    return target
