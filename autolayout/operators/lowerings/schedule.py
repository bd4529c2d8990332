"""A layer's work as data: launches of routines and calls of torch, over windows of slots.

>>> import torch
>>> from autolayout.operators.runtime.runner import Runner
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

from autolayout.contraction.lowerings.operations import Window
from autolayout.kernels.toolchain import Kernel
from autolayout.operators.lowerings.cpp.routine import Routine, packed
from autolayout.strides import Order, dense_strides


class Derivation(NamedTuple):
    """How to make a packed or transformed copy of a weight."""

    key: Hashable  # Equal keys make equal copies of one tensor.
    make: Callable[[Tensor], Tensor]
    nbytes: int


Keep = Callable[[Tensor, Derivation], Tensor]  # Finds the copy of a weight, or makes it.


class Launch(NamedTuple):
    routine: Routine
    parameters: bytes
    windows: tuple[Window | None, ...]


class TorchCall(NamedTuple):
    function: Callable[..., Any]
    windows: tuple[Window | None, ...]
    makes: int | None = None  # The slot that takes its result.


class Fetch(NamedTuple):
    """Takes the kept copy of the weight that a window shows."""

    derivation: Derivation
    windows: tuple[Window]
    makes: int


Step = Launch | TorchCall | Fetch


@dataclass
class Schedule:
    compiles: bool  # Copies may use a kernel.
    steady: set[int] = field(default_factory=set)  # The slots of weights that may be copied.
    steps: list[Step] = field(default_factory=list)
    slots: list[Window] = field(default_factory=list)  # Each as a whole.
    inputs: list[int] = field(default_factory=list)
    buffers: set[int] = field(default_factory=set)  # The slots that the runner must allocate.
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
        function: Callable[..., Tensor],
        windows: Sequence[Window | None],
        shape: Sequence[int],
        order: Order,
    ) -> Window:
        """Call a function that returns a new float32 tensor, dense in `order`."""
        made = self._slot(shape, dense_strides(shape, order), torch.float32)
        self.steps.append(TorchCall(function, tuple(windows), made.slot))
        return made

    def fetch(self, weight: Window, derivation: Derivation, like: Window | None = None) -> Window:
        """The kept copy of a steady weight. Without `like`, only torch can read it."""
        made = self._slot(*((like.shape, like.strides) if like else ((), ())), weight.dtype)
        keyed = derivation._replace(key=(derivation.key, weight.shape, weight.strides))
        self.steps.append(Fetch(keyed, (weight,), made.slot))
        return made

    def _slot(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Window:
        self.slots.append(Window(len(self.slots), dtype, 0, tuple(shape), tuple(strides)))
        return self.slots[-1]


def nbytes_of(window: Window) -> int:
    return math.prod(window.shape) * window.dtype.itemsize
