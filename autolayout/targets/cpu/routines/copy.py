"""Copies between layouts, by `copy.h` where a kernel may run."""

import math
from typing import NamedTuple

import torch

from autolayout.hardware.allocation import copy_into
from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.program.windows import is_dense, viewed
from autolayout.support.strides import Order, dense_strides
from autolayout.targets.cpu.routines.routine import Routine, Source, routine, threads_for

_Seven = tuple[int, int, int, int, int, int, int]
_RANK = 7
_BLOCK = 8192  # Elements in a task.
_MOVED_AS = {4: torch.float32, 8: torch.float64}  # By the size of an element.


class _Parameters(NamedTuple):
    sizes: _Seven
    source: _Seven
    target: _Seven
    block_rows: int
    block_columns: int


class _Dim(NamedTuple):
    size: int
    source: int
    target: int


SOURCE = Source("copy", _Parameters, 2, ("squares",))


def routine_for(dtype: torch.dtype) -> Routine | None:
    return routine(SOURCE, _MOVED_AS[dtype.itemsize]) if dtype.itemsize in _MOVED_AS else None


def copy(schedule: Schedule, source: Window | None, target: Window) -> None:
    """Without a source, it writes zeros."""
    if 0 in target.shape:
        return
    dims, kernel = _merged(source or target, target), routine_for(target.dtype)
    columns = dims.pop()
    rows = min(dims[::-1], key=lambda dim: abs(dim.source) or math.inf, default=_Dim(1, 0, 0))
    transposes = rows.source == 1 and columns.source != 1
    rows = rows if transposes or not dims else dims[-1]
    outer = [dim for dim in dims if dim is not rows]
    if not schedule.compiles or kernel is None or len(outer) > _RANK - 2:
        if source is None:
            schedule.write(torch.Tensor.zero_, target)
        else:
            schedule.write(copy_into, target, source)
        return
    if transposes and columns.source > rows.target:
        block_columns = min(columns.size, 64)
        block_rows = _BLOCK // block_columns // 16 * 16
    elif transposes:
        block_rows = min(rows.size, 64)
        block_columns = _BLOCK // block_rows // 16 * 16
    else:
        block_columns = min(columns.size, _BLOCK)
        block_rows = _BLOCK // block_columns
    dims = [*[_Dim(1, 0, 0)] * (_RANK - 2 - len(outer)), *outer, rows, columns]
    sizes, from_strides, to_strides = zip(*dims, strict=True)
    parameters = _Parameters(sizes, from_strides, to_strides, block_rows, block_columns)
    schedule.launch(kernel, threads_for(math.prod(sizes)), parameters, source, target)


def _merged(source: Window, target: Window) -> list[_Dim]:
    """The dimensions in the target's order, with neighbours joined where both layouts allow."""
    given = map(_Dim, target.shape, source.strides, target.strides)
    dims: list[_Dim] = []
    for dim in sorted((dim for dim in given if dim.size > 1), key=lambda dim: -dim.target):
        if dims and dims[-1][1:] == (dim.source * dim.size, dim.target * dim.size):
            dim = dim._replace(size=dim.size * dims.pop().size)
        dims.append(dim)
    return dims or [_Dim(1, 1, 1)]


def laid_out(schedule: Schedule, window: Window, order: Order) -> Window:
    """The same values, dense in `order`: a copy, unless they already lie so."""
    if is_dense(window, order):
        return viewed(window, window.shape, dense_strides(window.shape, order))
    target = schedule.new(window.shape, order, window.dtype)
    copy(schedule, window, target)
    return target
