"""A schedule that is ready to run. Neighbouring launches run without Python in between."""

import functools
import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction.planning.problem import Operand
from autolayout.errors import DeclinedError
from autolayout.program import arena
from autolayout.program.builder import (
    Derivation,
    Fetch,
    Keep,
    Launch,
    Schedule,
    TorchCall,
    Wanted,
    as_it_is,
    nbytes_of,
)
from autolayout.program.operations import Window
from autolayout.support.lazy import lazy
from autolayout.support.tables import BindingTable
from autolayout.targets import kept_memory
from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.checksum import ChecksumKernel
from autolayout.targets.cpu.kernels.sequence import Sequencer, table
from autolayout.targets.cpu.kernels.toolchain import Kernel
from autolayout.torch_api.tensors import address_to_read

Slots = list[Any]  # A tensor or None for each slot, and last the arena.
Action = Callable[[Slots], object]

_CPU = torch.device("cpu")
_derivations: BindingTable[tuple[Schedule, Window]] = BindingTable(1024)


class Runner:
    """Takes a tensor for each input of a schedule, and returns one for each of `results`.

    A result must cover a slot of its own. Unless it `recycles`, it keeps no result's memory.
    """

    def __init__(
        self,
        schedule: Schedule,
        results: Sequence[Window],
        keep: Keep | None = None,
        recycles: bool = True,
    ) -> None:
        self._slots = schedule.slots
        self._results = {window.slot: window for window in results}
        self._recycles = recycles
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        fetches = [step for step in schedule.steps if type(step) is Fetch]
        self._steps = [step for step in schedule.steps if type(step) is not Fetch]
        for index, step in enumerate(self._steps):
            for slot in [window.slot for window in step.windows if window is not None]:
                first.setdefault(slot, index)
                last[slot] = index
        for whole in [self._slots[slot] for slot in schedule.foldings if slot in first]:
            fetches.append(schedule.fetching(whole, as_it_is(whole), whole.slot))
        position = {slot: at for at, slot in enumerate(schedule.inputs)}
        wanted = [
            Wanted(x.derivation, tuple([position[window.slot] for window in x.windows]))
            for x in fetches
        ]
        self._keeper = keep(wanted) if keep and wanted else None
        self._given = [*schedule.inputs, *(step.makes for step in fetches)]
        self._offsets, self._arena_bytes = arena.plan(
            {
                slot: arena.Lifetime(first[slot], last[slot], nbytes_of(self._slots[slot]))
                for slot in first
                if slot in schedule.buffers and slot not in self._results
            }
        )
        self._allocated = [
            (slot, self._allocator(slot)) for slot in self._results if slot in schedule.buffers
        ]
        made = {step.makes for step in schedule.steps if type(step) is TorchCall} - {None}
        self._made = [
            slot for slot, x in self._results.items() if slot in made and x != self._slots[slot]
        ]
        temporary = [slot for slot in last if slot in made and slot not in self._results]
        self.peak_bytes = self._arena_bytes + sum(nbytes_of(self._slots[x]) for x in temporary)
        self.kept_bytes = sum(step.derivation.nbytes for step in fetches)
        helpers: list[Kernel] = [Sequencer(), *[ChecksumKernel()] * bool(wanted)]
        self.kernels = frozenset([*schedule.kernels, *helpers] if schedule.kernels else [])
        self._ends = {slot: last[slot] for slot in temporary}

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The kept copies of weights that a run needs."""
        return [] if self._keeper is None else self._keeper(tensors)

    def __call__(self, *tensors: Tensor, copies: list[Tensor] | None = None) -> list[Tensor]:
        slots: Slots = [None] * (len(self._slots) + 1)
        given = *tensors, *(self.fetch(tensors) if copies is None else copies)
        for slot, tensor in zip(self._given, given, strict=True):
            slots[slot] = tensor
        for slot, allocate in self._allocated:
            slots[slot] = allocate()
        if self._arena_bytes:
            slots[-1] = kept_memory.borrow(self._arena_bytes, _CPU)
        for action in self._actions:
            action(slots)
        if self._arena_bytes:
            kept_memory.give_back(slots[-1])
        for slot in self._made:
            slots[slot].as_strided_(*self._results[slot][3:])
        return [slots[slot] for slot in self._results]

    def _allocator(self, slot: int) -> Callable[[], Tensor]:
        _, dtype, _, shape, strides = window = self._results[slot]
        if nbytes_of(window) < kept_memory.RECYCLED_FROM_BYTES:
            return functools.partial(_blank(dtype).new_empty_strided, shape, strides)
        result, recycles = Operand("", shape, strides, dtype, _CPU), self._recycles
        return lambda: kept_memory.new_result(result, recycles)

    @lazy
    def _actions(self) -> list[Action]:
        toolchain.load(self.kernels)
        actions = []
        ending = defaultdict(list)
        for slot, index in self._ends.items():
            ending[index].append(slot)
        numbered: list[Any] = list(enumerate(self._steps))
        for kind, group in itertools.groupby(numbered, lambda entry: type(entry[1])):
            entries = list(group)
            for run in [entries] if kind is Launch else [[entry] for entry in entries]:
                steps = [step for _, step in run]
                actions.append(self._launches(steps) if kind is Launch else self._call(*steps))
                actions += [_freeing(slot) for index, _ in run for slot in ending[index]]
        return actions

    def _getter(self, window: Window | None) -> Callable[[Slots], Tensor | None]:
        if window is None:
            return lambda slots: None
        slot, dtype, offset, shape, strides = window
        if slot in self._offsets:
            start = self._offsets[slot] // dtype.itemsize + offset
            return lambda slots: slots[-1][dtype].as_strided(shape, strides, start)
        if window == self._results.get(slot, self._slots[slot]) == self._slots[slot]:
            return itemgetter(slot)
        return lambda slots: slots[slot].as_strided(
            shape, strides, slots[slot].storage_offset() + offset
        )

    def _call(self, step: TorchCall) -> Action:
        function, getters, makes = step.function, list(map(self._getter, step.windows)), step.makes

        def call(slots: Slots) -> None:
            result = function(*[get(slots) for get in getters])
            if makes is not None:
                slots[makes] = result

        return call

    def _launches(self, steps: list[Launch]) -> Action:
        """The bases are null, the arena, and then slots."""
        bases: dict[int, int] = {}

        def pointer(window: Window | None) -> tuple[int, int]:
            if window is None:
                return 0, 0
            start = self._offsets.get(window.slot)
            base = bases.setdefault(window.slot, len(bases) + 2) if start is None else 1
            return base, (start or 0) + window.offset * window.dtype.itemsize

        entries = table((x.routine, x.parameters, list(map(pointer, x.windows))) for x in steps)
        run, pack = toolchain.functions[Sequencer()], struct.Struct(f"{len(bases) + 2}q").pack
        has_arena = bool(self._arena_bytes)

        def launch(slots: Slots) -> None:
            start = slots[-1].address if has_arena else 0
            if not run(entries, pack(0, start, *[address_to_read(slots[slot]) for slot in bases])):
                raise DeclinedError("a kernel leaves these values to torch")

        return launch


@functools.cache
def _blank(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=_CPU)


def _freeing(slot: int) -> Action:
    return lambda slots: slots.__setitem__(slot, None)


def derived(
    schedule: Schedule, weight: Window, key: Hashable, emit: Callable[[Schedule, Window], Window]
) -> Window:
    """What `emit` makes of a weight: once if that is steady, and else in every run."""
    if weight.slot not in schedule.steady:
        return emit(schedule, weight)
    if (weight, key) not in schedule.derived:
        schedule.derived[weight, key] = _kept(schedule, weight, key, emit)
    return schedule.derived[weight, key]


def _kept(
    schedule: Schedule, weight: Window, key: Hashable, emit: Callable[[Schedule, Window], Window]
) -> Window:
    whole = schedule.slots[weight.slot]  # The window may have strides that no tensor can.
    kind = key, weight[1:], whole[1:], schedule.compiles
    if (found := _derivations.get(kind)) is None:
        own = Schedule(schedule.compiles)
        given = own.given_as(whole.shape, whole.strides, whole.dtype)
        found = _derivations.remember(kind, (own, emit(own, weight._replace(slot=given.slot))))
    own, made = found
    schedule.kernels |= own.kernels

    def make(tensor: Tensor) -> Tensor:
        return Runner(own, [made], recycles=False)(tensor)[0]

    return schedule.fetch(whole, Derivation((key, weight[2:]), make, nbytes_of(made)), made)
