"""A layer's work as data: launches of routines and calls of torch, over windows of slots.

>>> import torch
>>> from autolayout.targets.runner import Runner
>>> schedule = Schedule(compiles=False)
>>> x = schedule.given(torch.empty(2, 3))
>>> doubled = schedule.new((2, 3))
>>> schedule.write(lambda x, out: torch.add(x, x, out=out), x, doubled)
>>> Runner(schedule, [doubled])(torch.ones(2, 3))[0].sum()
tensor(12.)
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.program.operations import Window
from autolayout.support.strides import Order, dense_strides
from autolayout.targets.cpu.kernels.toolchain import Kernel
from autolayout.targets.cpu.routines.routine import Routine, packed


class Derivation(NamedTuple):
    """How to make a packed or transformed copy of a weight."""

    key: Hashable  # Equal keys make equal copies of one tensor.
    make: Callable[..., Tensor]  # Takes the weight, and any others that are folded into it.
    nbytes: int


class Wanted(NamedTuple):
    """A kept copy, with the positions of its weights among a run's tensors. The first owns it."""

    derivation: Derivation
    sources: tuple[int, ...]


# Makes the function that finds some copies, or makes them, given a run's tensors.
Keep = Callable[[Sequence[Wanted]], Callable[[Sequence[Tensor]], list[Tensor]]]


class Folding(NamedTuple):
    """A function of steady weights. It runs only when a copy is made from its result."""

    key: Hashable
    function: Callable[..., Tensor]
    sources: tuple[int, ...]  # Slots.


class Launch(NamedTuple):
    routine: Routine
    parameters: bytes
    windows: tuple[Window | None, ...]


class TorchCall(NamedTuple):
    function: Callable[..., Any]
    windows: tuple[Window | None, ...]
    makes: int | None = None  # The slot that takes its result.


class Fetch(NamedTuple):
    """Takes a kept copy, given the whole slots of its weights."""

    derivation: Derivation
    windows: tuple[Window, ...]
    makes: int


Step = Launch | TorchCall | Fetch


@dataclass
class Schedule:
    compiles: bool  # Copies may use a kernel.
    steady: set[int] = field(default_factory=set)  # The slots of weights that may be copied.
    steps: list[Step] = field(default_factory=list)
    slots: list[Window] = field(default_factory=list)  # Each as a whole.
    foldings: dict[int, Folding] = field(default_factory=dict)  # By the slot that stands for one.
    inputs: list[int] = field(default_factory=list)
    buffers: set[int] = field(default_factory=set)  # The slots that the runner must allocate.
    derived: dict[tuple[Window, Hashable], Window] = field(default_factory=dict)  # From weights.
    kernels: set[Kernel] = field(default_factory=set)

    def given(self, tensor: Tensor) -> Window:
        """The next argument of the runner, which will lie as `tensor` does."""
        return self.given_as(tensor.shape, tensor.stride(), tensor.dtype)

    def given_as(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Window:
        self.inputs.append(len(self.slots))
        return self._slot(shape, strides, dtype)

    def new(
        self, shape: Sequence[int], order: Order | None = None, dtype: torch.dtype = torch.float32
    ) -> Window:
        """A dense buffer, which lives from its first use to its last."""
        self.buffers.add(len(self.slots))
        return self._slot(shape, dense_strides(shape, order or range(len(shape))), dtype)

    def launch(
        self, routine: Routine, threads: int, parameters: Any, *windows: Window | None
    ) -> None:
        self.kernels.add(routine)
        self.steps.append(Launch(routine, packed(threads, parameters), windows))

    def write(self, function: Callable[..., Any], *windows: Window | None) -> None:
        """Call a function of tensors, which writes to one of them."""
        self.steps.append(TorchCall(function, windows))

    def call(
        self,
        function: Callable[..., Any],
        windows: Sequence[Window | None],
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype = torch.float32,
    ) -> Window:
        """Call a function that returns a tensor which lies so, in memory other than the arena."""
        made = self._slot(shape, strides, dtype)
        self.steps.append(TorchCall(function, tuple(windows), made.slot))
        return made

    def folded(self, folding: Folding, like: Window) -> Window:
        """A steady weight that needs no memory, unless a step reads it directly."""
        made = self._slot(like.shape, like.strides, like.dtype)
        self.foldings[made.slot] = folding
        self.steady.add(made.slot)
        return made

    def fetch(self, weight: Window, derivation: Derivation, like: Window | None = None) -> Window:
        """The kept copy of a steady weight. Without `like`, only torch can read it."""
        made = self._slot(*((like.shape, like.strides) if like else ((), ())), weight.dtype)
        self.steps.append(self.fetching(weight, derivation, made.slot))
        return made

    def fetching(self, weight: Window, derivation: Derivation, makes: int) -> Fetch:
        key, function, sources = self.foldings.get(weight.slot) or ((), _itself, (weight.slot,))

        def make(*tensors: Tensor) -> Tensor:
            whole = function(*tensors)
            start = whole.storage_offset() + weight.offset
            return derivation.make(whole.as_strided(weight.shape, weight.strides, start))

        text = repr((derivation.key, key, weight[2:]))  # A string keeps its hash.
        windows = tuple([self.slots[slot] for slot in sources])
        return Fetch(Derivation(text, make, derivation.nbytes), windows, makes)

    def _slot(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Window:
        self.slots.append(Window(len(self.slots), dtype, 0, tuple(shape), tuple(strides)))
        return self.slots[-1]


def nbytes_of(window: Window) -> int:
    return math.prod(window.shape) * window.dtype.itemsize


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def as_it_is(window: Window) -> Derivation:
    return Derivation("itself", _itself, nbytes_of(window))
