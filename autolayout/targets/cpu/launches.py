"""Binds kernels to the addresses of a run's buffers.

A pointer is an offset from a base. The bases are the tensors of some slots, then null, the arena,
and the arena again: `pieces.h` moves that last one to each thread's own row.
"""

import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.program.operations import Launch, Pieces, Row
from autolayout.program.program import Program
from autolayout.program.symbolic import Symbol
from autolayout.program.windows import Window
from autolayout.support.lazy import lazy
from autolayout.support.strides import span
from autolayout.support.tables import picker
from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.sequence import (
    PiecesKernel,
    Sequencer,
    address_of,
    packed,
    table,
    with_pool,
)
from autolayout.targets.cpu.kernels.toolchain import Kernel
from autolayout.targets.target import Action, Slots
from autolayout.torch_api.libraries import thread_pool
from autolayout.torch_api.tensors import address_to_read, is_zero_without_memory


def in_turn(launches: Sequence[Launch], program: Program) -> Action:
    """They run from one loop in C++, without Python in between."""
    return _launcher(Sequencer(), *_table(launches, program), program.takes_zeros)


@dataclass(frozen=True)
class _Form:
    """A table for the sequencer, without its addresses and the numbers that depend on sizes."""

    words: list[int]
    kernels: dict[int, Kernel]  # By the place of its address.
    pools: list[int]  # The places of the thread pool's address.
    blanks: list[int]
    picks: list[int]  # For each blank, which of a row's numbers it takes.
    windows: tuple[Window, ...]  # The bases.

    @lazy
    def linked(self) -> tuple[Any, Any, Any]:
        words = np.array(self.words, np.int64)
        words[self.pools] = thread_pool()
        words[list(self.kernels)] = list(map(address_of, self.kernels.values()))
        return words, np.array(self.blanks, np.intp), np.array(self.picks, np.intp)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "linked"}


def row_of(launches: Sequence[Launch], program: Program) -> Row:
    """For routines whose parameters and offsets may be symbols."""
    pointers, bases = _pointers(launches, program)
    words, kernels, pools = list[Any](), {}, []
    for launch, own in zip(launches, pointers, strict=True):
        parameters = launch.parameters.words()  # type: ignore[attr-defined]
        kernels[len(words)] = launch.kernel
        words += 0, len(own), len(parameters), *itertools.chain(*own)
        pools.append(len(words))
        words += parameters
    blanks = [at for at, word in enumerate(words) if type(word) is Symbol]
    numbers = {words[at].name: words[at] for at in blanks}
    ranks = {name: rank for rank, name in enumerate(numbers)}
    picks = [ranks[words[at].name] for at in blanks]
    known = [0 if type(word) is Symbol else int(word) for word in (*words, 0)]
    windows = tuple([Window(slot, torch.uint8, 0, (), ()) for slot in bases])
    return Row(_Form(known, kernels, pools, blanks, picks, windows), tuple(numbers.values()))


def filled_in(row: Row) -> Action:
    words, blanks, picks = row.form.linked
    words = words.copy()
    words[blanks] = np.frombuffer(packed(row.numbers), np.int64)[picks]
    return _launcher(Sequencer(), words.tobytes(), [x.slot for x in row.windows], False)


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
    return _launcher(PiecesKernel(), with_pool(numbers) + entries, bases, program.takes_zeros)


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
    pointers, bases = _pointers(launches, program, first, own)
    pairs = zip(launches, pointers, strict=True)
    return table([(x.kernel, x.parameters.packed(), each) for x, each in pairs]), bases


def _pointers(
    launches: Sequence[Launch], program: Program, first: Sequence[int] = (), own: int | None = None
) -> tuple[list[list[tuple[int, int]]], list[int]]:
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

    return [list(map(pointer, x.windows)) for x in launches], list(bases)


def _launcher(kernel: Kernel, parameters: bytes, bases: Sequence[int], takes_zeros: bool) -> Action:
    function, pack = toolchain.functions[kernel], struct.Struct(f"{len(bases) + 3}q").pack
    tensors_in = picker(bases)

    def launch(slots: Slots) -> None:
        given = tensors_in(slots)
        if takes_zeros and any(map(is_zero_without_memory, given)):
            given = [_zeros(x) if is_zero_without_memory(x) else x for x in given]
        arena = 0 if slots[-1] is None else slots[-1].address
        if not function(parameters, pack(*map(address_to_read, given), 0, arena, arena)):
            raise DeclinedError("a kernel leaves these values to torch")

    return launch


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros(span(like), dtype=like.dtype, device=like.device)
