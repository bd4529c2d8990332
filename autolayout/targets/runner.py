"""Runs a program, for einsum, operators and graphs alike."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from autolayout.hardware.allocation import copy_into
from autolayout.program.operations import Kernel, Launch, Library, Pieces, Row
from autolayout.program.program import Packed, Program, Role
from autolayout.program.windows import Window
from autolayout.support.lazy import lazy
from autolayout.targets import calls, kept_memory
from autolayout.targets.kept_memory import ArenaMemory
from autolayout.targets.lookup import target_for
from autolayout.targets.target import Action, Slots

# Makes the function that finds some copies of weights, or makes them, given a run's inputs.
Keep = Callable[[Sequence[Packed]], Callable[[Sequence[Tensor]], list[Tensor]]]


class Runner:
    """Takes a tensor for each input of a program. Returns its result, or a tuple of several.

    It binds the operations when it first runs, so one that is only ranked costs little. On the
    host, the arena may be kept between runs, and the memory of results that nobody holds any more.

    >>> from autolayout.program.builder import Builder
    >>> builder = Builder()
    >>> rows = builder.laid_out(builder.given((2, 3), (1, 2), torch.float32), (0, 1))
    >>> Runner(builder.finish([rows]), torch.device("cpu"))([torch.ones(3, 2).T]).stride()
    (3, 1)
    """

    def __init__(
        self,
        program: Program,
        device: torch.device,
        keep: Keep | None = None,
        keeps_arena: bool = True,
        recycles: bool = True,
        empty: Callable[..., Tensor] | None = None,
    ) -> None:
        """`empty` makes a small result from its shape, its strides and its dtype."""
        self._empty = empty
        self.program, self.device, self.target = program, device, target_for(device)
        self._fetch = keep(program.packed) if keep and program.packed else None
        self._keeps_arena = keeps_arena and self.target.is_host
        self._recycles = recycles and self.target.is_host

    @property
    def has_run(self) -> bool:
        return "_bound" in vars(self)

    def kernels(self) -> Sequence[Kernel]:
        return self.target.kernels(self.program)

    def prepare(self) -> None:
        """Load or compile its kernels, if it has any."""
        self.target.load(self.kernels())

    def __call__(
        self, inputs: Sequence[Tensor], out: Tensor | None = None, arena: ArenaMemory | None = None
    ) -> Any:
        """`out` takes the only result, and must have its strides."""
        blank, packed, allocators, actions, collect = self._bound
        slots: Slots = [*inputs, *blank]
        if self._fetch is not None:
            for slot, copy in zip(packed, self._fetch(inputs)):  # noqa: B905  # A keyword is slow.
                slots[slot] = copy
        for slot, allocate in allocators:
            slots[slot] = allocate() if out is None else out
        if borrows := arena is None and (nbytes := self.program.arena.nbytes):
            arena = (kept_memory.borrow if self._keeps_arena else ArenaMemory)(nbytes, self.device)
        slots[-1] = arena
        for action in actions:
            action(slots)
        if borrows and self._keeps_arena:
            kept_memory.give_back(slots[-1])
        return collect(slots) if out is None or allocators else copy_into(out, collect(slots))

    @lazy
    def _bound(self) -> tuple[list[None], list[int], list[tuple[int, Any]], list[Action], Action]:
        program, results = self.program, self.program.results
        if not all(map(self.target.loaded().__contains__, self.kernels())):
            self.prepare()
        actions = self._actions()
        allocators = []
        for window in results:
            role, _, *form = program.buffers[window.slot]
            if role is Role.RESULT:
                allocators.append((window.slot, self._allocator(window)))
            elif [window.shape, window.strides] != form:
                actions.append(_viewing(window))
        packed = [x.slot for x in program.packed]
        held = [x.slot for x in results] + packed
        held += [x.makes for x in program.operations if type(x) is Library and x.makes is not None]
        blank = [None] * (max(held, default=0) + 2)
        collect = itemgetter(*[x.slot for x in results]) if results else lambda slots: ()
        return blank, packed, allocators, actions, collect

    def _allocator(self, window: Window) -> Callable[[], Tensor]:
        _, dtype, _, shape, strides = window
        is_small = window.nbytes() < kept_memory.RECYCLED_FROM_BYTES
        if is_small and self._empty:
            return functools.partial(self._empty, shape, strides, dtype)
        if not self.target.is_host or is_small:
            return functools.partial(_blank(dtype, self.device).new_empty_strided, shape, strides)
        return functools.partial(kept_memory.new_result, window, self.device, self._recycles)

    def _actions(self) -> list[Action]:
        """Launches in a row are one action. What a library made is dropped after its last use."""
        program, operations = self.program, self.program.operations
        ending = defaultdict(list)
        if any(type(each) is Library for each in operations):
            last = {x.slot: at for at, each in enumerate(operations) for x in each.windows if x}
            for slot in last.keys() - {window.slot for window in program.results}:
                if program.buffers[slot].role is Role.MADE:
                    ending[last[slot]].append(slot)
        actions = []
        for kind, group in itertools.groupby(
            range(len(operations)), lambda at: type(operations[at])
        ):
            indices = list(group)
            for run in [indices] if kind is Launch else [[at] for at in indices]:
                if kind in (Launch, Pieces, Row):
                    actions.append(self.target.bind([operations[at] for at in run], program))
                else:
                    actions.append(calls.bind(operations[run[0]], program))
                actions += [_dropping(slot) for at in run for slot in ending.get(at, ())]
        return actions


@functools.cache
def _blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def _dropping(slot: int) -> Action:
    return lambda slots: slots.__setitem__(slot, None)


def _viewing(window: Window) -> Action:
    """Whoever made the tensor may still hold it, and the caller must not get a view."""
    slot, _, _, shape, strides = window
    return lambda slots: slots.__setitem__(slot, slots[slot].detach().as_strided_(shape, strides))
