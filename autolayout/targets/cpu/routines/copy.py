"""Copies between layouts, by `copy.h`. It can widen half precision on the way."""

import math
from typing import NamedTuple

import torch

from autolayout.program.costs import Rates
from autolayout.program.operations import Launch
from autolayout.program.windows import Window, merged
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.strides import order_of
from autolayout.targets.cpu.routines.routine import Parameters, Routine, Source, lanes, threads_for

_Seven = tuple[int, int, int, int, int, int, int]
_RANK = 7
_BLOCK = 8192  # Elements in a task.
_SECONDS_PER_ELEMENT = 4e-10
# By the size of an element.
_MOVED_AS = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.float32,
    8: torch.float64,
    16: torch.complex128,
}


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


class _Timed(Parameters):
    def seconds(self, kernel: Routine, rates: Rates) -> float:
        each = _SECONDS_PER_ELEMENT / self.threads + 2 / rates.elements
        return math.prod(self.values.sizes) * each


def routine_for(source: torch.dtype, target: torch.dtype) -> Routine | None:
    if source in HALF_DTYPES and target == torch.float32:
        return Routine(SOURCE, target, lanes(target), widens=source)
    moved = _MOVED_AS[target.itemsize]
    width = 1 if moved.is_complex else min(lanes(moved), 16)
    return Routine(SOURCE, moved, width) if source == target else None


def launch_of(source: Window | None, target: Window, threads: int | None = None) -> Launch | None:
    """Without a source, it writes zeros. It uses at most `threads`, if those are given."""
    read, order = source or target, order_of(target.shape, target.strides)
    dims = [_Dim(*dim) for dim in merged((read, target), order)] or [_Dim(1, 1, 1)]
    kernel = routine_for(read.dtype, target.dtype)
    columns = dims.pop()
    rows = min(dims[::-1], key=lambda dim: abs(dim.source) or math.inf, default=_Dim(1, 0, 0))
    transposes = rows.source == 1 and columns.source != 1
    rows = rows if transposes or not dims else dims[-1]
    outer = [dim for dim in dims if dim is not rows]
    if kernel is None or len(outer) > _RANK - 2:
        return None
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
    wanted = threads_for(math.prod(sizes))
    return Launch((source, target), kernel, _Timed(min(wanted, threads or wanted), parameters))
