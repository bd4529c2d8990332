"""Binds kernels to the addresses of a program's slots."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autolayout.contraction.planning.problem import Problem
from autolayout.program.operations import Launch, Pieces
from autolayout.support.strides import span
from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.sequence import Entry, PiecesKernel, Sequencer, packed, table
from autolayout.targets.cpu.kernels.toolchain import Kernel
from autolayout.torch_api.libraries import thread_pool
from autolayout.torch_api.tensors import address_to_read, is_zero_without_memory

Call = Callable[[Sequence[Tensor]], None]

_OWN = -1  # Stands for a thread's own part of the workspace.


def single(operation: Launch, problem: Problem) -> Call:
    kernel, parameters, places = _entry(operation)
    return launcher(kernel, parameters, [x for x, _ in places], [at for _, at in places])


def in_turn(operations: Sequence[Launch], problem: Problem) -> Call:
    entries = list(map(_entry, operations))
    slots = list(dict.fromkeys([slot for *_, places in entries for slot, _ in places]))
    return launcher(Sequencer(), _table(entries, slots), slots)


def in_pieces(operation: Pieces, problem: Problem) -> Call:
    """See `pieces.h` for the parameters."""
    wholes, workspace = (*problem.operands, problem.result), len(problem.operands) + 1

    def own(slot: int, at: int) -> tuple[int, int]:
        return (_OWN if slot >= workspace and at >= operation.start else slot), at

    entries = [
        (kernel, parameters, list(itertools.starmap(own, places)))
        for kernel, parameters, places in map(_entry, operation.launches)
    ]
    moving = [i for i in range(workspace) if any(dim.strides[i] for dim, _ in operation.loops)]
    used = [slot for *_, places in entries for slot, _ in places if slot != _OWN]
    slots = [*dict.fromkeys(moving + used), _OWN]
    tasks = _tasks([(dim.size, step) for dim, step in operation.loops])
    steps = [[x.strides[i] * wholes[i].dtype.itemsize for x, _ in operation.loops] for i in moving]
    numbers = [
        thread_pool(),
        operation.threads,
        len(tasks),
        len(slots),
        len(moving),
        operation.room,
    ]
    numbers += itertools.accumulate(map(len, tasks), initial=0)
    for corner in itertools.chain(*tasks):
        numbers += [sum(a * b for a, b in zip(corner, each, strict=True)) for each in steps]
    parameters = packed(numbers) + _table(entries, slots)
    last = workspace if operation.start + operation.room else 0
    return launcher(PiecesKernel(), parameters, [*slots[:-1], last])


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


def _entry(operation: Launch) -> Entry:
    """Its pointers count from the starts of slots."""
    places = [(window.slot, window.offset * window.dtype.itemsize) for window in operation.pointers]
    return operation.kernel, packed([thread_pool(), *operation.parameters.numbers()]), places


def _table(entries: Sequence[Entry], slots: Sequence[int]) -> bytes:
    base = {slot: index for index, slot in enumerate(slots)}
    return table((*rest, [(base[x], at) for x, at in places]) for *rest, places in entries)  # type: ignore[misc]


def launcher(
    kernel: Kernel, parameters: bytes, slots: Sequence[int], offsets: Sequence[int] = ()
) -> Call:
    """Calls a kernel with the address of each slot, plus its offset in bytes."""
    function, pack = toolchain.functions[kernel], struct.Struct(f"{len(slots)}q").pack
    is_shifted = any(offsets)

    def call(tensors: Sequence[Tensor]) -> None:
        given = [tensors[slot] for slot in slots]
        if any(map(is_zero_without_memory, given)):  # Autograd makes such tensors.
            given = [_zeros(x) if is_zero_without_memory(x) else x for x in given]
        addresses = map(address_to_read, given)
        function(
            parameters, pack(*(map(int.__add__, addresses, offsets) if is_shifted else addresses))
        )

    return call


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros(span(like), dtype=like.dtype, device=like.device)
