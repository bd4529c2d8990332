"""The operations of a program. Each lists the windows that it reads or writes.

They are named tuples, since every new signature makes its own.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from autolayout.program.call import Call
from autolayout.program.windows import Window

Kernel = Hashable  # It describes code that a target can build.


class Dim(NamedTuple):
    """Labels that merge into one dimension, with a stride in each of some views."""

    label: str  # The innermost.
    size: int
    strides: tuple[int, ...]
    labels: str = ""  # All of them, where a builder has merged them.


class Copy(NamedTuple):
    windows: tuple[Window, Window]  # The source and the target.


class Sum(NamedTuple):
    """Sums the dimensions in which the target has stride 0."""

    windows: tuple[Window, Window]
    by_slices: bool  # Add the terms one by one, each a long slice.


class Multiply(NamedTuple):
    """An elementwise product. With `terms`, one for each shift along those, added up."""

    windows: tuple[Window, Window, Window]  # The factors and the target.
    terms: tuple[Dim, ...] = ()


class MultiplySum(NamedTuple):
    """`Multiply` into scratch memory, then `Sum`, block by block along `axis`."""

    windows: tuple[Window, Window, Window, Window]  # The factors, the target and the scratch.
    axis: int


class Matmul(NamedTuple):
    """`mm` or `bmm`: one for each shift along `looped`, and added up along `terms`."""

    windows: tuple[Window, Window, Window]
    looped: tuple[Dim, ...]
    terms: tuple[Dim, ...]


class Library(NamedTuple):
    """Calls a function with a tensor for each window. Whatever a target lacks is one of these."""

    windows: tuple[Window | None, ...]
    call: Call
    makes: int | None = None  # The slot that takes its result.


class Parameters(Protocol):
    """What a kernel is told at run time. That of a contraction's step has `seconds` too."""

    def packed(self) -> bytes:
        """As the kernel reads them."""


class Launch(NamedTuple):
    """Calls a kernel with its parameters, and a pointer to the start of each window."""

    windows: tuple[Window | None, ...]
    kernel: Any
    parameters: Parameters


class Pieces(NamedTuple):
    """Launches that make one piece of the result, for all pieces. Each thread takes whole ones.

    The last piece along a label is moved back to overlap its neighbour, so all are alike.
    """

    launches: tuple[Launch, ...]
    loops: tuple[tuple[Dim, int], ...]  # With a stride in each of the first slots; and a step.
    room: Window  # A row of bytes for each thread. Windows in its slot lie in the thread's own.

    @property
    def windows(self) -> list[Window | None]:
        return [self.room, *(window for launch in self.launches for window in launch.windows)]


class Row(NamedTuple):
    """Launches in a row, as a target has packed them, with blanks for what depends on sizes."""

    form: Any  # It has the `windows` that are outside the arena, with their slots alone.
    numbers: tuple[int, ...]

    @property
    def windows(self) -> tuple[Window, ...]:
        return self.form.windows


Operation = Copy | Sum | Multiply | MultiplySum | Matmul | Library | Launch | Pieces | Row


def turns(dims: Sequence[Dim]) -> int:
    return math.prod([dim.size for dim in dims])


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
