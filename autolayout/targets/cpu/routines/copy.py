"""Copies between layouts, by `copy.h`. It can widen or round half precision on the way."""

import math
from typing import Any, NamedTuple

import torch

from autolayout.program.costs import Rates
from autolayout.program.operations import Launch
from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window, merged
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.strides import even_blocks, order_of
from autolayout.targets.cpu.routines.routine import Parameters, Routine, Source, lanes, threads_for

_LOOPS = 10  # As in the header.
_Loops = tuple[int, int, int, int, int, int, int, int, int, int]
_Pair = tuple[int, int]  # For the rows and the columns.
_TASK = 8192  # Elements.
_SIDE = 64  # Of a block that is transposed.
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
    sizes: _Pair
    source: _Pair
    target: _Pair
    block: _Pair
    loops: _Pair  # Those that count their blocks.
    turns: _Loops
    source_steps: _Loops
    target_steps: _Loops
    all_blocks: int
    task_blocks: int


class _Dim(NamedTuple):
    size: int
    source: int
    target: int


SOURCE = Source("copy", _Parameters, 2, ("squares",))


class _Timed(Parameters):
    def seconds(self, kernel: Routine, rates: Rates) -> float:
        each = _SECONDS_PER_ELEMENT / self.threads + 2 / rates.elements
        values = self.values
        return values.all_blocks * math.prod(values.block) * each


def routine_for(source: torch.dtype, target: torch.dtype) -> Routine | None:
    if source in HALF_DTYPES and target == torch.float32:
        return Routine(SOURCE, target, lanes(target), widens=source)
    if source == torch.float32 and target in HALF_DTYPES:
        return Routine(SOURCE, source, lanes(source), narrows=target)
    moved = _MOVED_AS[target.itemsize]
    width = 1 if moved.is_complex else min(lanes(moved), 16)
    return Routine(SOURCE, moved, width) if source == target else None


def launch_of(source: Window | None, target: Window, threads: int | None = None) -> Launch | None:
    """Without a source, it writes zeros. It uses at most `threads`, if those are given."""
    read, order = source or target, order_of(target.shape, target.strides)
    dims = [_Dim(*dim) for dim in merged((read, target), order)] or [_Dim(1, 1, 1)]
    kernel = routine_for(read.dtype, target.dtype)
    if kernel is None or len(dims) > _LOOPS:
        return None
    wanted = threads_for(math.prod(target.shape))
    timed = _Timed(min(wanted, threads) if threads else wanted, _parameters(tuple(dims)))
    return Launch((source, target), kernel, timed)


@one_step
def _parameters(given: tuple[_Dim, ...]) -> _Parameters:
    *dims, columns = given
    rows = min(dims[::-1], key=lambda dim: abs(dim.source) or math.inf, default=_Dim(1, 0, 0))
    transposes = rows.source == 1 and columns.source != 1
    if dims and not transposes:  # Each row is a stream on one side, and few streams are faster.
        rows = min(dims[-1], rows, key=lambda dim: dim.size)
    outer = [dim for dim in dims if dim is not rows]
    width = even_blocks(columns.size, _SIDE if transposes else _TASK, min(columns.size, 16))
    height = even_blocks(rows.size, _TASK // max(width, _SIDE * transposes), min(rows.size, 16))
    # The kernel finds a block's rows and columns from the turns of their loops, which move nothing.
    loops = [
        (_Dim(-(-dim.size // step), 0, 0), step * _nearness(dim))
        for dim, step in ((rows, height), (columns, width))
    ]
    loops += [(dim, _nearness(dim)) for dim in reversed(outer)]
    ranks = sorted(range(len(loops)), key=lambda at: loops[at][1])
    turns = zip(
        *[loops[at][0] for at in ranks], *[_Dim(1, 0, 0)] * (_LOOPS - len(loops)), strict=True
    )
    count = math.prod([dim.size for dim, _ in loops])
    numbers: Any = (
        *zip(rows, columns, strict=True),
        (height, width),
        (ranks.index(0), ranks.index(1)),
        *turns,
    )
    return _Parameters._make((*numbers, count, max(_TASK // (height * width), 1)))


def _nearness(dim: _Dim) -> int:
    """Loops with short steps on either side go innermost, so that a cache line is used up."""
    return min(abs(dim.source) or dim.target, dim.target)
