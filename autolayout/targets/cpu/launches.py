"""Binds kernels to the addresses of a run's buffers.

A pointer is an offset from a base. The bases are the tensors of some slots, then null, the arena,
and the arena again: `pieces.h` moves that last one to each thread's own row.
"""

import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.program.operations import Launch, Pieces
from autolayout.program.program import Program
from autolayout.program.windows import Window
from autolayout.support.strides import span
from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.sequence import PiecesKernel, Sequencer, table, with_pool
from autolayout.targets.cpu.kernels.toolchain import Kernel
from autolayout.targets.target import Action, Slots
from autolayout.torch_api.tensors import address_to_read, is_zero_without_memory


def in_turn(launches: Sequence[Launch], program: Program) -> Action:
    """They run from one loop in C++, without Python in between."""
    return _launcher(Sequencer(), *_table(launches, program))


def in_pieces(operation: Pieces, program: Program) -> Action:
    """See `pieces.h` for the parameters."""
    launches, loops, room = operation
    moving = [i for i in range(len(loops[0][0].strides)) if any(x.strides[i] for x, _ in loops)]
    entries, bases = _table(launches, program, moving, room.slot)
    tasks = _tasks([(dim.size, step) for dim, step in loops])
    steps = [[x.strides[i] * program.buffers[i].dtype.itemsize for x, _ in loops] for i in moving]
    threads, nbytes = room.shape
    numbers = [threads, len(tasks), len(bases) + 3, len(moving), nbytes]
    numbers += itertools.accumulate(map(len, tasks), initial=0)
    for corner in itertools.chain(*tasks):
        numbers += [sum(a * b for a, b in zip(corner, each, strict=True)) for each in steps]
    return _launcher(PiecesKernel(), with_pool(numbers) + entries, bases)


def _tasks(loops: Sequence[tuple[int, int]]) -> list[list[tuple[int, ...]]]:
    """The corners of the pieces, given sizes and steps. Those that overlap stay together.

    >>> _tasks([(2, 1), (10, 4)])
    [[(0, 0)], [(0, 4), (0, 6)], [(1, 0)], [(1, 4), (1, 6)]]
    """
    turns = [
        [(start, start) for start in range(0, size - step + 1, step)]
        + [(size - step, size - step - size % step)] * bool(size % step)
        for size, step in loops
    ]
    tasks = defaultdict(list)
    for turn in itertools.product(*turns):
        corner, task = zip(*turn, strict=True)
        tasks[task].append(corner)
    return list(tasks.values())


def _table(
    launches: Sequence[Launch], program: Program, first: Sequence[int] = (), own: int | None = None
) -> tuple[bytes, list[int]]:
    """Also returns the slots that are bases, with `first` first."""
    starts = program.arena.starts
    used = [x.slot for launch in launches for x in launch.windows if x and x.slot not in starts]
    bases = {slot: index for index, slot in enumerate(dict.fromkeys([*first, *used]))}

    def pointer(window: Window | None) -> tuple[int, int]:
        if window is None:
            return len(bases), 0
        slot, offset = window.slot, window.offset * window.dtype.itemsize
        if slot in bases:
            return bases[slot], offset
        return len(bases) + 1 + (slot == own), starts[slot] + offset

    entries = [(x.kernel, x.parameters.packed(), list(map(pointer, x.windows))) for x in launches]
    return table(entries), list(bases)


def _launcher(kernel: Kernel, parameters: bytes, bases: Sequence[int]) -> Action:
    function, pack = toolchain.functions[kernel], struct.Struct(f"{len(bases) + 3}q").pack

    def launch(slots: Slots) -> None:
        given = [slots[slot] for slot in bases]
        if any(map(is_zero_without_memory, given)):  # Autograd makes such tensors.
            given = [_zeros(x) if is_zero_without_memory(x) else x for x in given]
        arena = 0 if slots[-1] is None else slots[-1].address
        if not function(parameters, pack(*map(address_to_read, given), 0, arena, arena)):
            raise DeclinedError("a kernel leaves these values to torch")

    return launch


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros(span(like), dtype=like.dtype, device=like.device)
