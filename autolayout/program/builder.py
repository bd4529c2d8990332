"""Collects the buffers and operations of a program.

>>> from autolayout.program.call import named
>>> builder = Builder()
>>> x = builder.given((2, 3), (1, 2), torch.float32)
>>> rows = builder.laid_out(x, (0, 1))
>>> doubled = builder.call(named(torch.mul, 2), [rows], like=rows)
>>> print(builder.finish([doubled]))
%0: input float32 [2, 3]
%1: temporary float32 [2, 3] at byte 0
%2: made float32 [2, 3]
copy %0[2:1 3:2], %1[2:3 3:1]
%2 = mul(2) %1[2:3 3:1]
return %2[2:3 3:1]
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import torch

from autolayout.program.arena import Arena, Lifetime, plan
from autolayout.program.call import Call, named
from autolayout.program.operations import Copy, Launch, Library, Operation
from autolayout.program.program import Buffer, Packed, Program, Role
from autolayout.program.windows import (
    ByWindow,
    Window,
    broadcast,
    compact,
    dense,
    is_dense,
    reshaped,
    sliced,
    viewed,
)
from autolayout.support.dtypes import widened
from autolayout.support.strides import Order, dense_strides, order_of
from autolayout.support.tables import BindingTable

B = TypeVar("B", bound="Builder")

# A target's kernel for a copy, if it has one. Without a source, it writes zeros.
Copier = Callable[[Window | None, Window], Launch | None]
Emit = Callable[["Builder", Window], Window]


class Folding(NamedTuple):
    """A function of steady weights. It runs only when a copy is made from its result."""

    key: str  # Equal for equal functions.
    call: Call
    sources: tuple[int, ...]  # Slots.


_packings: BindingTable[Program] = BindingTable(4096)  # They serve every shape of a model's input.


class Builder:
    """With a `copier`, the program may have kernels."""

    plan_arena = staticmethod(plan)

    def __init__(self, copier: Copier | None = None) -> None:
        self.copier = copier
        self.buffers: list[Buffer] = []
        self.operations: list[Operation] = []
        self.scalars: set[int] = set()  # The slots of numbers that lie on the host in any case.
        self.steady: set[int] = set()  # The slots of weights of which a copy may be kept.
        self.margin = 0  # Kernels may read so many bytes beyond a temporary buffer.
        self._foldings: dict[int, Folding] = {}  # By the slot that stands for one.
        self._packed: list[Packed] = []
        self.shared = ByWindow()  # Copies that several operations may need.

    def fork(self: B) -> B:
        """A builder with the same buffers, and no operations yet. It must pack no weights."""
        fork = copy.copy(self)
        fork.buffers, fork.operations, fork.shared = list(self.buffers), [], ByWindow()
        return fork

    def buffer(self, role: Role, like: Window) -> Window:
        _, dtype, _, shape, strides = like
        self.buffers.append(Buffer(role, dtype, shape, strides))
        return Window(len(self.buffers) - 1, dtype, 0, shape, strides)

    def whole(self, slot: int) -> Window:
        _, dtype, shape, strides = self.buffers[slot]
        return Window(slot, dtype, 0, shape, strides)

    def given(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Window:
        """The next input. They come before all other buffers."""
        return self.buffer(Role.INPUT, Window(-1, dtype, 0, tuple(shape), tuple(strides)))

    def new(self, shape: Sequence[int], dtype: torch.dtype, order: Order | None = None) -> Window:
        """A dense buffer, which lives from its first use to its last."""
        return self.buffer(Role.TEMPORARY, dense(shape, dtype, order))

    def emit(self, operation: Operation) -> None:
        self.operations.append(operation)

    def write(self, call: Call, *windows: Window | None) -> None:
        """Call a function of tensors, which writes to one of them."""
        self.emit(Library(windows, call))

    def call(
        self, call: Call, windows: Sequence[Window | None], like: Window, role: Role = Role.MADE
    ) -> Window:
        """Call a function whose result has the form of `like`, and is no view of the arena."""
        made = self.buffer(role, like)
        self.emit(Library(tuple(windows), call, made.slot))
        return made

    def copy(self, source: Window | None, target: Window) -> None:
        """Without a source, it writes zeros."""
        if 0 in target.shape:
            return
        if launch := self.copier and self.copier(source, target):
            self.emit(launch)
        elif source is None:
            self.write(named(torch.Tensor.zero_), target)
        else:
            self.emit(Copy((source, target)))

    def laid_out(self, window: Window, order: Order, dtype: torch.dtype | None = None) -> Window:
        """The same values, dense in `order` and in `dtype`: a copy, unless they already are."""
        dtype = dtype or window.dtype
        if dtype == window.dtype and is_dense(window, order):
            return viewed(window, window.shape, dense_strides(window.shape, order))

        def copied() -> Window:
            self.copy(window, made := self.new(window.shape, dtype, order))
            return made

        return self.shared.get((window, tuple(order), dtype), copied)

    def converted(self, window: Window, dtype: torch.dtype) -> Window:
        """The same values in `dtype`, in the same order. What is expanded stays so."""
        if dtype == window.dtype:
            return window
        made = compact(window)
        return broadcast(self.laid_out(made, order_of(*made[3:]), dtype), window.shape)

    def widened(self, window: Window) -> Window:
        """In float32, if it is in 16 bits."""
        return self.converted(window, widened(window.dtype))

    def reshaped(self, window: Window, shape: Sequence[int]) -> Window:
        found = reshaped(window, shape)
        if found is None:
            window = self.laid_out(window, tuple(range(len(window.shape))))
            return viewed(window, shape, dense_strides(shape, range(len(shape))))
        return found

    def padded(self, x: Window, margins: Sequence[tuple[int, int]], order: Order) -> Window:
        """With zeros before and after each of the last dimensions. It is widened."""
        margins = [*[(0, 0)] * (len(x.shape) - len(margins)), *margins]
        shape = [size + sum(pair) for size, pair in zip(x.shape, margins, strict=True)]
        out = inner = self.new(shape, widened(x.dtype), order)
        for dim, (size, (before, after)) in enumerate(zip(x.shape, margins, strict=True)):
            if before or after:
                self.copy(None, sliced(inner, dim, 0, before))
                self.copy(None, sliced(inner, dim, before + size, after))
                inner = sliced(inner, dim, before, size)
        self.copy(x, inner)
        return out

    def folded(self, folding: Folding, like: Window) -> Window:
        """A steady weight that needs no memory, unless an operation reads it directly."""
        made = self.buffer(Role.PACKED, like)
        self._foldings[made.slot] = folding
        self.steady.add(made.slot)
        return made

    def derived(self, weight: Window, key: Hashable, emit: Emit, nbytes: int = 0) -> Window:
        """What `emit` makes of a weight: a kept copy if the weight is steady, else in every run.

        Equal keys must make equal copies. `nbytes` is for a copy whose shape does not tell.
        """
        if weight.slot not in self.steady:
            return emit(self, weight)

        def kept() -> Window:
            self._packed.append(
                packed := self._packing(len(self.buffers), weight, key, emit, nbytes)
            )
            return self.buffer(Role.PACKED, *packed.program.results)

        return self.shared.get((weight, key, Packed), kept)

    def _packing(self, slot: int, weight: Window, key: Hashable, emit: Emit, nbytes: int) -> Packed:
        folding = self._foldings.get(weight.slot)
        sources = folding.sources if folding else (weight.slot,)
        text = repr((key, folding and folding.key, weight[1:]))  # A string keeps its hash.
        wholes = [self.buffers[source] for source in sources]
        kind = text, self.copier, self.buffers[weight.slot], *wholes
        if (program := _packings.get(kind)) is None:
            own = Builder(self.copier)
            whole, *_ = given = [own.given(x.shape, x.strides, x.dtype) for x in wholes]
            if folding:
                whole = own.call(folding.call, given, self.whole(weight.slot))
            made = emit(own, weight._replace(slot=whole.slot))
            program = _packings.remember(kind, own.finish([made]))
        return Packed(slot, sources, text, program, nbytes or program.results[0].nbytes())

    def arena(self, first: int = 0) -> Arena:
        """Places the temporary buffers from the slot `first` on, by their first and last uses."""
        begins: dict[int, int] = {}
        ends: dict[int, int] = {}
        for index, operation in enumerate(self.operations):
            for window in operation.windows:
                if window is not None:
                    begins.setdefault(window.slot, index)
                    ends[window.slot] = index
        lifetimes = [
            Lifetime(slot, begin, ends[slot], self.buffers[slot].nbytes())
            for slot, begin in begins.items()
            if slot >= first and self.buffers[slot].role is Role.TEMPORARY
        ]
        return self.plan_arena(lifetimes, self.margin)

    def finish(self, results: Sequence[Window], name: str = "") -> Program:
        """Each of `results` must cover a buffer of its own. Nothing may be added afterwards."""
        buffers, operations = self.buffers, self.operations
        for slot, dtype, _, shape, strides in results:
            if buffers[slot].role is Role.TEMPORARY:
                buffers[slot] = Buffer(Role.RESULT, dtype, shape, strides)
        if self._foldings:
            read = {x.slot for each in operations for x in each.windows if x}
            for slot in filter(read.__contains__, self._foldings):
                self._packed.append(self._packing(slot, self.whole(slot), "", lambda _, x: x, 0))
        launches = [x for each in operations for x in getattr(each, "launches", (each,))]
        kernels = [launch.kernel for launch in launches if type(launch) is Launch]
        kernels += [kernel for packed in self._packed for kernel in packed.program.kernels]
        made = {x.makes for x in operations if type(x) is Library} - {x.slot for x in results}
        made_bytes = sum(buffers[slot].nbytes() for slot in made if slot is not None)
        parts = tuple(buffers), tuple(self._packed), tuple(operations), tuple(results)
        return Program(*parts, self.arena(), made_bytes, tuple(dict.fromkeys(kernels)), name)
