"""Layer norm and RMS norm, by `norm.h`."""

import math
from typing import NamedTuple

import torch

from autolayout.layers.transformers import Norm
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.targets.cpu.routines.routine import Source, launch, routine, threads_for

_TASK_FLOATS = 4096  # They stay in the first-level cache between the passes.
_MAX_COLUMNS = 1 << 14  # A longer row would leave the cache between its passes.


class _Parameters(NamedTuple):
    rows: int
    columns: int
    row_step: int
    block_rows: int
    centres: int
    eps: float


SOURCE = Source("norm", _Parameters, 4, ("floats",))


def suits(layer: Norm) -> bool:
    return layer.columns <= _MAX_COLUMNS


def emit(builder: Builder, layer: Norm) -> Window:
    shape, columns = layer.x.shape, layer.columns
    rows = math.prod(shape) // columns
    x = builder.reshaped(layer.x, (rows, columns))
    x = builder.widened(x) if x.strides[1] == 1 else builder.laid_out(x, (0, 1), torch.float32)
    dtypes = {each.dtype for each in (layer.weight, layer.bias) if each}
    stored = layer.dtype if dtypes == {layer.dtype} else x.dtype
    vectors = [
        each and builder.laid_out(builder.reshaped(each, (columns,)), (0,), stored)
        for each in (layer.weight, layer.bias)
    ]
    out = builder.new(shape, x.dtype)
    kernel = routine(SOURCE, x.dtype).within(layer.dtype).reading(stored)
    block = min(-(-_TASK_FLOATS // columns), 4 * kernel.width)
    parameters = _Parameters(rows, columns, x.strides[0], block, layer.centres, layer.eps)
    launch(builder, kernel, threads_for(rows * (columns + 32)), parameters, x, *vectors, out)
    return out
