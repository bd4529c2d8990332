"""How `in_place.h` cuts a product into tasks and into blocks for the caches."""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

from autolayout.program.symbolic import one_step
from autolayout.support.strides import even_blocks
from autolayout.targets.cpu.kernels.tiles import padded
from autolayout.targets.cpu.routines.geometry import cached_floats
from autolayout.targets.cpu.routines.routine import Routine

MAX_RUN = 256  # Terms, or blocks of them, that are added in a row. A longer sum would drift.
MEMORY_ROWS = 12  # With fewer rows, a product waits for its weights.

_MAX_DOT_ROWS = 64  # More repay the transposing of weights into panels.
_DOT_TERMS = 4  # For each row. Fewer do not repay adding up the lanes of each sum.
_FEW_TERMS = 128  # As in by_streams.h.
_TILE = 3  # As in by_dots.h.
_TASKS_PER_THREAD = 4
_MAX_ROWS = _TASK_COLUMNS = 256  # The sums of a task stay in the second-level cache.
_PANEL_FLOATS = 8192  # Most of the first-level cache.


class Way(enum.IntEnum):
    """Each has a header of its name."""

    BY_STREAMS = 0
    BY_DOTS = 1
    BY_PANELS = 2


class Blocks(NamedTuple):
    way: int
    block_rows: int
    block_terms: int
    task_columns: int
    keeps_rows: int  # A thread packs the rows once for all its tasks.
    sums: int  # The floats of the two parts of a thread's memory.
    room: int


@one_step
@functools.lru_cache(maxsize=4096)
def blocks_for(
    kernel: Routine, rows: int, columns: Sequence[int], terms: int, threads: int, by_terms: bool
) -> Blocks:
    """`columns` has those of each weight, and `by_terms` says whether their terms are adjacent."""
    if rows <= _stream_rows(kernel, terms, by_terms) and not kernel.size:
        return _for_streams(kernel.width, rows, columns, threads, by_terms)
    is_long = terms >= _DOT_TERMS * rows or max(columns) <= kernel.width
    if rows <= _MAX_DOT_ROWS and is_long and by_terms and not kernel.size:
        return _for_dots(kernel, rows, columns, terms, threads)
    return _for_panels(kernel, rows, columns, terms, threads, by_terms)


def _stream_rows(kernel: Routine, terms: int, by_terms: bool) -> int:
    """One pass takes a row for each four lanes. A second repays only where the other ways copy."""
    passes = 2 if kernel.widens or not by_terms else 1
    return max(2, passes * kernel.width // 4 * (terms > _FEW_TERMS))


def _task_columns(columns: Sequence[int], tasks: int, fewest: int, most: int, unit: int) -> int:
    """For about so many tasks in one block of rows."""
    return even_blocks(max(columns), min(max(-(-sum(columns) // tasks), fewest), most), unit)


def _balanced_columns(columns: Sequence[int], row_blocks: int, threads: int, panel: int) -> int:
    """Those of a task with which the last thread ends first. Each task reads its rows again.

    >>> _balanced_columns([640], 1, 2, 64), _balanced_columns([1536], 4, 2, 64)
    (64, 256)
    """

    def time(count: int) -> int:
        tasks = row_blocks * sum(-(-each // count) for each in columns)
        each = min(count, max(columns))
        # The last term is for a thread that is slower than the rest.
        return -(-tasks // threads) * (each + 8) + each // 4

    return min(range(panel, _TASK_COLUMNS + 1, panel), key=time)


def _for_streams(
    width: int, rows: int, columns: Sequence[int], threads: int, by_terms: bool
) -> Blocks:
    """Where a stream runs along the columns, each thread takes as many as it can."""
    held = 1 << (rows - 1).bit_length()
    if by_terms:
        count = _task_columns(columns, 2 * threads, width, 1024, width)  # Streams start slowly.
        return Blocks(Way.BY_STREAMS, rows, MAX_RUN * width, count, False, held * count, 0)
    count = _task_columns(columns, threads, 1, 32768 // max(held, 2), 32)
    return Blocks(Way.BY_STREAMS, rows, MAX_RUN, count, False, 2 * held * count, 0)


def _for_dots(
    kernel: Routine, rows: int, columns: Sequence[int], terms: int, threads: int
) -> Blocks:
    """A tile's rows and a strip's weights share the first-level cache, and all rows the second."""
    width = kernel.width
    block_rows, depth = padded(rows, _TILE * width // 4), even_blocks(terms, 512, width)
    keeps_rows = block_rows * terms <= 2 * cached_floats()
    fewest = width if keeps_rows else min(192, -(-sum(columns) // threads))
    count = _task_columns(columns, _TASKS_PER_THREAD * threads, fewest, 384, width)
    sums = count * block_rows
    room = 8 * (depth + width) + block_rows * (padded(terms, width) if keeps_rows else depth)
    return Blocks(
        Way.BY_DOTS, block_rows, depth, count, keeps_rows, padded(sums, 16), padded(room, 16)
    )


def _for_panels(
    kernel: Routine, rows: int, columns: Sequence[int], terms: int, threads: int, by_terms: bool
) -> Blocks:
    """Memory is fast only in long runs. If they are columns, a few rows take many and few terms."""
    block_rows, lane = even_blocks(rows, _MAX_ROWS, kernel.tile.rows), kernel.size or 1
    is_few = rows <= 4 * MEMORY_ROWS and not by_terms
    usual = MAX_RUN if kernel.size else min(_PANEL_FLOATS // kernel.panel, MAX_RUN)
    if is_few:
        usual = 16 if rows <= 8 else 32 if rows <= 32 else 64
    unit = lane * (kernel.width if by_terms or kernel.size else 4)
    depth = even_blocks(terms, max(lane * usual, -(-terms // MAX_RUN)), unit)
    if is_few:
        count = _task_columns(columns, threads, 1, 2048, kernel.panel)
    else:
        count = _balanced_columns(columns, -(-rows // block_rows), threads, kernel.panel)
    rounded = padded(2 * block_rows, 16) + block_rows * depth // 2 if kernel.size else 0
    room = depth // lane * kernel.panel + rounded
    return Blocks(
        Way.BY_PANELS, block_rows, depth, count, False, count * block_rows, padded(room, 16)
    )
