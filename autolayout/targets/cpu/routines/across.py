"""Arg-reductions and scans along an axis that is not the innermost, by `across.h`."""

import math
from typing import NamedTuple

import torch

from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.support.strides import Order, order_of
from autolayout.targets.cpu.routines.copy import laid_out
from autolayout.targets.cpu.routines.geometry import even_blocks
from autolayout.targets.cpu.routines.routine import Source, routine, threads_for

EXTREME, RUNNING_EXTREME, RUNNING_SUM = range(3)  # As in the header.
DTYPES = (torch.float32, torch.float64)

_STRIP = 2048  # Likewise.


class _Parameters(NamedTuple):
    kind: int
    largest: int
    outer: int
    axis: int
    inner: int
    strip: int


class Task(NamedTuple):
    kind: int
    largest: bool = True
    has_values: bool = True


SOURCE = Source("across", _Parameters, 3)


def order_for(x: Window, dim: int) -> Order | None:
    """An order in which `dim` has a register of elements inside it: that of `x`, if it will do."""
    own = order_of(x.shape, x.strides)
    for order in (own, (dim, *(d for d in own if d != dim))):
        inner = math.prod([x.shape[d] for d in order[order.index(dim) + 1 :]])
        if x.dtype in DTYPES and inner >= routine(SOURCE, x.dtype).width and x.shape[dim] < 1 << 31:
            return order
    return None


def emit(schedule: Schedule, x: Window, dim: int, order: Order, task: Task) -> list[Window]:
    """Returns the values and the indices, as far as there are any. A reduced axis has size 1."""
    x, kernel = laid_out(schedule, x, order), routine(SOURCE, x.dtype)
    at, sizes = order.index(dim), [x.shape[d] for d in order]
    outer, inner = math.prod(sizes[:at]), math.prod(sizes[at + 1 :])
    shape = [1 if d == dim and task.kind == EXTREME else n for d, n in enumerate(x.shape)]
    values = schedule.new(shape, order, x.dtype) if task.has_values else None
    indices = schedule.new(shape, order, torch.int64) if task.kind != RUNNING_SUM else None
    threads = threads_for(math.prod(sizes))
    strip = even_blocks(inner, min(_STRIP, -(-inner * outer // threads)), 2 * kernel.width)
    parameters = _Parameters(task.kind, task.largest, outer, sizes[at], inner, strip)
    schedule.launch(kernel, threads, parameters, x, values, indices)
    return [window for window in (values, indices) if window is not None]
