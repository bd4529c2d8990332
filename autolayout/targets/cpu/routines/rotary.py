"""A rotary embedding, by `rotary.h`."""

import math
from typing import Any, NamedTuple

import torch

from autolayout.layers.transformers import Rotary
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.targets.cpu.routines.attention import by_rows
from autolayout.targets.cpu.routines.routine import Source, Triple, launch, routine, threads_for

_TASK_FLOATS = 8192
_ORDER = (0, 2, 1, 3)  # That of heads which a product has made side by side.


class _Parameters(NamedTuple):
    sizes: Triple
    x: Triple
    cos: Triple
    sin: Triple
    half: int
    block_rows: int


SOURCE = Source("rotary", _Parameters, 4, ("floats",))


def emit(builder: Builder, layer: Rotary) -> Window:
    given, shape = [by_rows(builder, x) for x in layer[:3]], layer.x.shape
    out = builder.new(shape, torch.float32, _ORDER)
    outer: Any = [
        tuple([each[dim] for dim in _ORDER[:3]]) for each in (shape, *(x.strides for x in given))
    ]
    values: Any = *outer, shape[3] // 2, -(-_TASK_FLOATS // shape[3])
    kernel, threads = routine(SOURCE, out.dtype).within(layer.dtype), threads_for(math.prod(shape))
    launch(builder, kernel, threads, _Parameters(*values), *given, out)
    return out
