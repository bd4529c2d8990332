"""Softmax and its logarithm, by `softmax.h`."""

import math
from typing import NamedTuple

from autolayout.layers.transformers import Softmax
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.targets.cpu.routines.routine import Source, launch, routine, threads_for

_TASK_FLOATS = 2048


class _Parameters(NamedTuple):
    rows: int
    columns: int
    row_step: int
    block_rows: int
    takes_logarithm: int


SOURCE = Source("softmax", _Parameters, 2, ("floats", "activations"))


def suits(layer: Softmax) -> bool:
    return layer.x.strides[-1] == 1


def emit(builder: Builder, layer: Softmax) -> Window:
    *batch, columns = shape = layer.x.shape
    x = builder.reshaped(builder.widened(layer.x), (rows := math.prod(batch), columns))
    x = x if x.strides[1] == 1 else builder.laid_out(x, (0, 1))
    out, block = builder.new(shape, x.dtype), -(-_TASK_FLOATS // (columns + 32))
    parameters = _Parameters(rows, columns, x.strides[0], block, layer.takes_logarithm)
    threads = threads_for(rows * (columns + 64))
    launch(builder, routine(SOURCE, x.dtype), threads, parameters, x, out)
    return out
