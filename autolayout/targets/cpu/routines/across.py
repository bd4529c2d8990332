"""Arg-reductions and scans along an axis that is not the innermost, by `across.h`."""

import math
from typing import NamedTuple

import torch

from autolayout.layers.across import EXTREME, RUNNING_SUM, Across
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.support.strides import Order, even_blocks, order_of
from autolayout.targets.cpu.routines.routine import Source, launch, routine, threads_for

DTYPES = (torch.float32, torch.float64)

_STRIP = 2048  # As in the header.


class _Parameters(NamedTuple):
    kind: int
    largest: int
    outer: int
    axis: int
    inner: int
    strip: int


SOURCE = Source("across", _Parameters, 3)


def suits(layer: Across) -> bool:
    return _order_for(layer.x, layer.dim) is not None


def _order_for(x: Window, dim: int) -> Order | None:
    """An order in which `dim` has a register of elements inside it: that of `x`, if it will do."""
    own = order_of(x.shape, x.strides)
    for order in (own, (dim, *(d for d in own if d != dim))):
        inner = math.prod([x.shape[d] for d in order[order.index(dim) + 1 :]])
        if x.dtype in DTYPES and inner >= routine(SOURCE, x.dtype).width and x.shape[dim] < 1 << 31:
            return order
    return None


def emit(builder: Builder, layer: Across) -> list[Window]:
    x, dim, task = layer
    order = _order_for(x, dim) or ()
    x, kernel = builder.laid_out(x, order), routine(SOURCE, x.dtype)
    at, sizes = order.index(dim), [x.shape[d] for d in order]
    outer, inner = math.prod(sizes[:at]), math.prod(sizes[at + 1 :])
    shape = [1 if d == dim and task.kind == EXTREME else n for d, n in enumerate(x.shape)]
    values = builder.new(shape, x.dtype, order) if task.has_values else None
    indices = builder.new(shape, torch.int64, order) if task.kind != RUNNING_SUM else None
    threads = threads_for(math.prod(sizes))
    strip = even_blocks(inner, min(_STRIP, -(-inner * outer // threads)), 2 * kernel.width)
    parameters = _Parameters(task.kind, task.largest, outer, sizes[at], inner, strip)
    launch(builder, kernel, threads, parameters, x, values, indices)
    return [window for window in (values, indices) if window is not None]
