"""Lowers a nest: picks the loop that fills the lanes, groups the accesses, and splits long sums."""

import functools
import math
import struct
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from autolayout.layers.fused.nest import FUNCTIONS, Address, Index, Nest, Term, cost_of, key_of
from autolayout.layers.fused.sums import in_two_stages
from autolayout.program.builder import Builder
from autolayout.program.operations import Launch
from autolayout.program.symbolic import one_step, untraced
from autolayout.program.windows import Window, compact
from autolayout.targets.cpu.fused.source import ANY_STEP, Access, NestKernel
from autolayout.targets.cpu.routines.routine import bits_of, lanes, threads_for
from autolayout.torch_api.libraries import thread_pool, vector_function

_SHORT_STEPS = range(5)  # They are compiled in, and take shuffles instead of a gather.
_GATHERING = 4  # Times a plain load.
_REUSED = 8  # An element that is loaded so often is worth a copy that needs no gather.
_TASK = 8192  # Elements.
_MAX_TURNS = 1024  # Of one part of a sum. `loops.h` adds them in two levels.
_SHARED_FROM, _FEWEST_UNITS = 1 << 16, 16


class _Parameters(NamedTuple):
    threads: int
    integers: tuple[int, ...]
    numbers: tuple[float, ...]

    def packed(self) -> bytes:
        words = thread_pool(), *self.words()[1:]
        return struct.pack(f"{len(words)}q", *words)

    def words(self) -> list[Any]:
        return [0, self.threads, *self.integers, *map(bits_of, self.numbers), 0]


@functools.cache
def is_available() -> bool:
    dtypes = torch.float32, torch.float64
    return all(vector_function(name, x, lanes(x)) for name in FUNCTIONS for x in dtypes)


def emit(builder: Builder, nest: Nest) -> bool:
    if not nest.sizes:
        nest = _with_one_loop(nest)
    strides = tuple([x.at.steps for x in nest.loads()]), tuple([x.at.steps for x in nest.stores()])
    width, kept = lanes(nest.dtype), len(nest.sizes) - nest.summed
    lane = int(_best_lane(nest.sizes, *strides, cost_of(nest.terms), width, kept))
    nest = nest.with_loads(lambda address: _without_gather(builder, nest.sizes, address, lane))
    _launch(builder, nest, lane)
    return True


def _with_one_loop(nest: Nest) -> Nest:
    def moved(address: Address) -> Address:
        return address._replace(at=Index(address.at.start, (0,)))

    results = tuple([(term, moved(address)) for term, address in nest.results])
    return nest.with_loads(moved)._replace(sizes=(1,), results=results)


def _reuse(sizes: Sequence[int], steps: Sequence[int]) -> int:
    return math.prod([size for size, step in zip(sizes, steps, strict=True) if not step])


@one_step
def _best_lane(sizes: Any, loads: Any, stores: Any, work: int, width: int, kept: int) -> int:
    def cost(loop: int) -> float:
        slow = [x for x in loads if x[loop] not in (0, 1) and _reuse(sizes, x) < _REUSED]
        slow += [x for x in stores if x[loop] != 1 and kept == len(sizes)]
        each = work + sum(1 if x[loop] in _SHORT_STEPS else _GATHERING for x in slow)
        row = 4 * (len(loads) + len(stores)) + 2 * width * (loop >= kept)
        return (each * -(-sizes[loop] // width) + row) / sizes[loop]

    return min(reversed(range(len(sizes))), key=cost)


def _without_gather(builder: Builder, sizes: Sequence[int], address: Address, lane: int) -> Address:
    """A copy with the lanes innermost, if the load is reused or is that of a transposed tensor."""
    slot, dtype, (start, steps, jumps) = address
    if jumps or steps[lane] == 0 or steps[lane] == 1 or any(step < 0 for step in steps):
        return address
    is_transposed = steps[lane] > _SHORT_STEPS[-1] and any(step == 1 for step in steps)
    if builder.buffers[slot].dtype != dtype or not (
        is_transposed or _reuse(sizes, steps) >= _REUSED
    ):
        return address
    order = *(loop for loop in range(len(sizes)) if loop != lane), lane
    copy = builder.laid_out(compact(Window(slot, dtype, start, tuple(sizes), steps)), order)
    moved = [new if old else 0 for old, new in zip(steps, copy.strides, strict=True)]
    return Address(copy.slot, dtype, Index(copy.offset, tuple(moved)))


def _runs(
    addresses: Sequence[Address], lane: int, dtype: torch.dtype, shortest: int
) -> list[list[int]]:
    """The places of neighbours in memory, where the lanes' step is at least `shortest`."""
    families: dict[Hashable, list[int]] = defaultdict(list)
    for at, (slot, own, (_, steps, jumps)) in enumerate(addresses):
        may_join = own == dtype and not jumps and steps[lane] >= shortest
        families[(slot, key_of(steps)) if may_join else at].append(at)
    runs: list[list[int]] = []
    for family in families.values():
        runs.append([])
        for at in sorted(family, key=lambda at: untraced(addresses[at].at.start)):
            run = runs[-1]
            follows = not run or addresses[at].at.start == addresses[run[-1]].at.start + 1
            runs += [[]] * (not follows or len(run) == lanes(dtype))
            runs[-1].append(at)
    return runs


class _Accesses:
    """Those of one launch, with their numbers and their pointers."""

    def __init__(self, counters: dict[int, int], lane: int) -> None:
        """`counters` has that of each loop apart from the lanes'."""
        self.listed: list[Access] = []
        self.numbers: list[int] = []
        self.slots: dict[int, int] = {}
        self._counters, self._lane = counters, lane

    def add(self, address: Address, members: int = 1, is_store: bool = False) -> int:
        slot, dtype, (start, steps, jumps) = address
        loops = [loop for loop in self._counters if loop < len(steps) and steps[loop]]
        outer = [jump for jump in jumps if jump.loop != self._lane]
        wraps = [jump for jump in jumps if jump.loop == self._lane]
        short = [members] if is_store else _SHORT_STEPS if members == 1 else []
        step = next((x for x in short if x == steps[self._lane]), ANY_STEP)
        self.numbers += start, *[steps[x] for x in loops], *[x for jump in outer for x in jump[1:]]
        self.numbers += [steps[self._lane]] * (step == ANY_STEP)
        self.numbers += [x for jump in wraps for x in jump[1:]]
        counted = [[self._counters[x] for x in each] for each in (loops, [x.loop for x in outer])]
        pointer = self.slots.setdefault(slot, len(self.slots))
        self.listed.append(Access(pointer, dtype, step, members, *map(tuple, counted), bool(wraps)))  # type: ignore[arg-type, call-arg]
        return len(self.listed) - 1


def _launch(builder: Builder, nest: Nest, lane: int) -> None:
    count, sizes = len(nest.sizes), nest.sizes
    kept = [loop for loop in range(count - nest.summed) if loop != lane]
    summed = [loop for loop in range(count - nest.summed, count) if loop != lane]
    is_along = len(summed) < nest.summed
    bare = NestKernel(
        nest.dtype, lanes(nest.dtype), (), (), (), len(kept), len(summed), is_along, nest.reduction
    )
    chunks = -(-sizes[lane] // bare.chunk)
    outer, inner = [1 if is_along else chunks], [chunks if is_along else 1]
    units = math.prod([sizes[x] for x in kept] + outer)
    turns = math.prod([sizes[x] for x in summed] + inner)
    parts, part_turns, task_units = _split(units, turns, math.prod(sizes))
    last = None
    if nest.summed and parts > 1:
        nest, last = in_two_stages(builder, nest, parts)
    # The part of a sum counts as one more loop, after the nest's own.
    counters = {loop: at + (at > len(kept)) for at, loop in enumerate([*kept, count, *summed])}
    accesses, loads = _Accesses(counters, lane), nest.loads()
    places: dict[int, tuple[int, int]] = {}
    for run in _runs(loads, lane, nest.dtype, len(_SHORT_STEPS)):
        access = accesses.add(loads[run[0]], len(run))
        places |= {at: (access, member) for member, at in enumerate(run)}
    targets, stores = nest.stores(), []
    runs = (
        [[x] for x in range(len(targets))] if nest.summed else _runs(targets, lane, nest.dtype, 2)
    )
    for run in runs:
        access = accesses.add(targets[run[0]], len(run), is_store=True)
        stores.append((access, tuple([nest.results[at][0] for at in run])))
    steps, numbers = _steps(nest.terms, places)
    kernel = bare._replace(accesses=tuple(accesses.listed), steps=steps, stores=tuple(stores))
    limits = *[sizes[x] for x in kept], parts, *outer, *[sizes[x] for x in summed], *inner
    result_steps = [x.at.steps[lane] for x in targets] if nest.summed else [0]
    integers = sizes[lane], units * parts, task_units, turns, part_turns, *limits, *result_steps
    threads = threads_for(math.prod(sizes) * (cost_of(nest.terms) + len(targets)) * 2 / bare.width)
    windows = tuple([Window(slot, torch.uint8, 0, (), ()) for slot in accesses.slots])
    builder.emit(
        Launch(windows, kernel, _Parameters(threads, (*integers, *accesses.numbers), numbers))
    )
    if last is not None:
        emit(builder, last)


def _steps(terms: Sequence[Term], places: dict[int, tuple[int, int]]) -> tuple[Any, Any]:
    """The terms without their data, and the numbers. `places` has the operands of each load."""
    steps, numbers, loads = [], list[float](), 0
    for name, operands, source in terms:
        if name == "load":
            operands, loads = places[loads], loads + 1
        elif name == "number":
            operands = (len(numbers),)
            numbers.append(source)
        steps.append((name, operands))
    return tuple(steps), tuple(numbers)


@one_step
def _split(units: int, turns: int, elements: int) -> tuple[int, int, int]:
    """The parts of a sum, the turns of each, and the units of a task.

    They do not depend on the number of threads, and so neither does the result.

    >>> _split(1, 4096, 1 << 20), _split(500, 1, 50_000)
    ((16, 256, 1), (1, 1, 81))
    """
    wanted = min(-(-_FEWEST_UNITS // units), turns // 8) if elements >= _SHARED_FROM else 1
    part_turns = -(-turns // max(wanted, -(-turns // _MAX_TURNS)))
    parts = -(-turns // part_turns)
    return parts, part_turns, max(_TASK * units * parts // elements, 1)
