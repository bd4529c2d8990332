"""Layer norm and RMS norm, by `norm.h`."""

from typing import NamedTuple

from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.targets.cpu.routines.copy import laid_out
from autolayout.targets.cpu.routines.routine import Source, routine, threads_for

MAX_COLUMNS = 1 << 14  # A longer row would leave the cache between its passes.


class _Parameters(NamedTuple):
    rows: int
    columns: int
    row_step: int
    block_rows: int
    centres: int
    eps: float


SOURCE = Source("norm", _Parameters, 4)


def emit(
    schedule: Schedule,
    x: Window,
    weight: Window | None,
    bias: Window | None,
    eps: float,
    centres: bool,
) -> Window:
    """Of the rows of a matrix."""
    rows, columns = x.shape
    x = x if x.strides[1] == 1 else laid_out(schedule, x, (0, 1))
    vectors = [vector and laid_out(schedule, vector, (0,)) for vector in (weight, bias)]
    out = schedule.new(x.shape)
    parameters = _Parameters(rows, columns, x.strides[0], -(-2048 // columns), centres, eps)
    schedule.launch(routine(SOURCE), threads_for(4 * rows * columns), parameters, x, *vectors, out)
    return out
