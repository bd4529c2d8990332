"""The rows of an embedding, by `lookup.h`."""

import math
from typing import NamedTuple

import torch

from autolayout.layers.transformers import Lookup
from autolayout.program.builder import Builder
from autolayout.program.windows import Window, broadcast, compact
from autolayout.targets.cpu.routines.routine import Source, launch, routine, threads_for

_TASK_FLOATS = 8192


class _Parameters(NamedTuple):
    indices: int
    rows: int
    columns: int
    row_step: int
    block_rows: int


SOURCE = Source("lookup", _Parameters, 3)


def suits(layer: Lookup) -> bool:
    return layer.table.strides[1] == 1 and layer.table.dtype == torch.float32


def emit(builder: Builder, layer: Lookup) -> Window:
    """Where the indices are expanded, so is the result."""
    table, indices = layer.table, compact(layer.indices)
    indices = builder.laid_out(indices, tuple(range(len(indices.shape))))
    count, (rows, columns) = math.prod(indices.shape), table.shape
    out = builder.new((*indices.shape, columns), table.dtype)
    parameters = _Parameters(count, rows, columns, table.strides[0], -(-_TASK_FLOATS // columns))
    kernel, threads = routine(SOURCE, table.dtype), threads_for(count * (columns + 64))
    launch(builder, kernel, threads, parameters, table, indices, out)
    return broadcast(out, (*layer.indices.shape, columns))
