"""A program as data: operations over windows of its operands, its result and its workspace.

Lowerings write these, `operation_costs.py` estimates them, and `runtime/calls.py` binds them to
torch's operators. They are named tuples, since every new signature makes its own.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from autolayout.contraction.planning.costs import Rates
from autolayout.contraction.planning.paths import Path
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.recipe import Variant
from autolayout.targets.cpu.kernels.sequence import PiecesKernel, Sequencer
from autolayout.targets.cpu.kernels.toolchain import Kernel


class Window(NamedTuple):
    """Part of a slot as a tensor. The slots are the operands, the result, and the workspace."""

    slot: int
    dtype: torch.dtype
    offset: int  # In elements. Only in the workspace is it ever above 0.
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def elements(self) -> int:
        """How many distinct elements it shows."""
        return math.prod([n for n, stride in zip(self.shape, self.strides, strict=True) if stride])


class Dim(NamedTuple):
    """Labels that merge into one dimension, with a stride in each of some views."""

    label: str  # The innermost.
    size: int
    strides: tuple[int, ...]
    labels: str = ""  # All of them, where a builder has merged them.


class Copy(NamedTuple):
    source: Window
    target: Window


class Sum(NamedTuple):
    """Sums the dimensions in which the target has stride 0."""

    source: Window
    target: Window
    by_slices: bool = False  # Add the terms one by one, each a long slice.


class Multiply(NamedTuple):
    """An elementwise product. With `terms`, one for each shift along those, added up."""

    left: Window
    right: Window
    target: Window
    terms: tuple[Dim, ...] = ()


class MultiplySum(NamedTuple):
    """`Multiply` into `scratch`, then `Sum`, block by block along `axis`."""

    left: Window
    right: Window
    target: Window
    scratch: Window
    axis: int


class Matmul(NamedTuple):
    """`mm` or `bmm`: one for each shift along `looped`, and added up along `terms`."""

    left: Window
    right: Window
    target: Window
    looped: tuple[Dim, ...] = ()
    terms: tuple[Dim, ...] = ()


class Parameters(Protocol):
    """What a kernel is told at run time."""

    def numbers(self) -> list[int]:
        """In the order in which the kernel reads them."""

    def seconds(self, kernel: Any, rates: Rates) -> float:
        """The cost model's time for the kernel's work."""


class Launch(NamedTuple):
    """Calls a kernel with its parameters, and a pointer to the start of each window."""

    kernel: Kernel
    parameters: Parameters
    pointers: tuple[Window, ...]


class Pieces(NamedTuple):
    """Launches that make one piece of the result, for all pieces. Each thread takes whole ones.

    The last piece along a label is moved back to overlap its neighbour, so all are alike.
    """

    launches: tuple[Launch, ...]
    loops: tuple[tuple[Dim, int], ...]  # With strides in the operands and the result; and a step.
    threads: int
    start: int  # From this byte of the workspace on, each thread has its own,
    room: int  # this far apart.


class TorchEinsum(NamedTuple):
    """The whole contraction by `torch.einsum`, along a path."""

    path: Path
    work: tuple[tuple[int, float], ...]  # For each step, its products and the elements it moves.
    returns_result: bool  # Torch's result has the strides that are wanted, and needs no copy.


Operation = Copy | Sum | Multiply | MultiplySum | Matmul | Launch | Pieces | TorchEinsum


class Program(NamedTuple):
    problem: Problem
    dtype: torch.dtype  # The working dtype.
    operations: tuple[Operation, ...]
    steps: tuple[Variant, ...]
    buffers: tuple[tuple[frozenset[str], int], ...]  # The labels and the bytes of each.
    copied_bytes: int
    workspace_bytes: int
    hidden_bytes: int  # The most that a torch operator allocates for itself.

    def kernels(self) -> list[Kernel]:
        found = [operation.kernel for operation in self.operations if type(operation) is Launch]
        joining = [Sequencer()] * (len(found) > 1)
        if self.operations and type(last := self.operations[-1]) is Pieces:
            found += PiecesKernel(), *[launch.kernel for launch in last.launches]
        return found + joining


def shifts(dims: Sequence[Dim], views: int) -> list[list[int]]:
    """For each index of `dims`, its offset in each of so many views."""
    found = [[0] * views]
    for dim in dims:
        found = [
            [at + i * stride for at, stride in zip(start, dim.strides, strict=True)]
            for start in found
            for i in range(dim.size)
        ]
    return found
