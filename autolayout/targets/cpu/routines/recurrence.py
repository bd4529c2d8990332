"""The time steps of a recurrent layer, by `recurrence.h`."""

from typing import Any, NamedTuple

import torch

from autolayout.layers.recurrence import GATES, Recurrence
from autolayout.program.builder import Builder
from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window
from autolayout.support.strides import even_blocks
from autolayout.targets.cpu.routines.geometry import cached_floats
from autolayout.targets.cpu.routines.routine import Source, launch, routine, threads_for

_MAX_TERMS = 256  # In each lane. A longer sum would drift.
_MOST_ROWS = 4  # As in the header.
_SHARED_FROM_CYCLES = 12_000  # Of one step. A shorter one does not repay waiting for other threads.


class _Parameters(NamedTuple):
    kind: int
    gates: int
    steps: int
    batch: int
    units: int
    directions: int
    gates_steps: tuple[int, int]  # For time and batch.
    block_rows: int
    parts: int


SOURCE = Source("recurrence", _Parameters, 13, ("floats", "activations"))


def suits(layer: Recurrence) -> bool:
    return layer.states[0].shape[2] <= _MAX_TERMS * routine(SOURCE, torch.float32).width


def emit(builder: Builder, layer: Recurrence) -> Window:
    kind, directions, states, last_states = layer
    kernel, gates = routine(SOURCE, torch.float32), directions[0].gates
    (steps, batch, _), units = gates.shape, states[0].shape[2]

    def dense(x: Window | None) -> Window | None:
        return x and builder.laid_out(x, tuple(range(len(x.shape))), torch.float32)

    pointers = [y for x in directions for y in (x.gates, *map(dense, (x.weight, *x.biases)))]
    pointers += [None] * (8 - len(pointers))
    for pair in (list(map(dense, states)), last_states):
        pointers += [*pair, None][:2]
    out = builder.new((steps, batch, len(directions) * units), torch.float32)
    weights = GATES[kind] * units * units
    threads, *tasks = _tasks(steps, batch, len(directions), weights, units, kernel.width)
    sizes: Any = steps, batch, units, len(directions), gates.strides[:2], *tasks
    parameters = _Parameters(list(GATES).index(kind), GATES[kind], *sizes)
    launch(builder, kernel, threads, parameters, *pointers, out)
    return out


@one_step
def _tasks(
    steps: int, batch: int, directions: int, weights: int, units: int, width: int
) -> tuple[int, int, int]:
    """The threads, the rows of a block, and the parts into which each step's units are cut.

    Directions and rows never wait for each other. Units do in each step, but then each thread
    needs only its part of the weights in its cache.
    """
    cycles = directions * max(batch, 2) * weights / width / 2
    threads = threads_for(steps * cycles)
    each = -(-threads // directions)
    has_rows = batch >= _MOST_ROWS * each and weights <= 2 * cached_floats()
    if has_rows or each == 1 or cycles < _SHARED_FROM_CYCLES:
        rows = even_blocks(batch, -(-batch // each), _MOST_ROWS)
        return min(threads, directions * -(-batch // rows)), rows, 1
    return threads, batch, min(each, -(-units // width))
