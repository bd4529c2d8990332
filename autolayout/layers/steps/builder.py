"""What lowerings build a program with: views, which go by labels, and room for buffers.

Take `ij,jk->ik` at sizes 2, 3 and 4, where the second operand is transposed. Its step is

    inputs  View(slot 0, {i: 3, j: 1}), View(slot 1, {j: 1, k: 3})
    target  View(slot 2, {i: 4, k: 1})

A lowering that wants that operand row-major asks for `new(["j", "k"])`. It gets View(slot 3,
{j: 4, k: 1}) at the start of the workspace, and `copy` emits the `Copy` that fills it. Operations
know no labels, so `dims` merges those that are neighbours in every view, and `windows` turns the
views into shapes and strides. Here nothing merges: the copy is from strides (1, 3) to (4, 1), at
shape (3, 4). After its `Matmul` the lowering calls `free`, so the next step can use that room.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from autolayout.contraction.planning.costs import rates_of
from autolayout.contraction.planning.problem import Problem
from autolayout.engine.spec.tensors import bucket
from autolayout.program.operations import Copy, Dim, Operation, Program, Window
from autolayout.targets.cpu.kernels.toolchain import Kernel

ALIGNMENT = 64  # Of each buffer, in bytes.
SPARE_LABEL = "#"  # For a dimension that a lowering adds; no equation has it.


@dataclass(frozen=True, slots=True)
class View:
    """Part of a slot. Labels of size 1 are absent."""

    slot: int
    strides: dict[str, int]
    dtype: torch.dtype
    offset: int = 0

    def order(self, labels: Iterable[str]) -> list[str]:
        """`labels`, outermost in memory first."""
        return sorted(sorted(labels), key=self.strides.__getitem__, reverse=True)

    def innermost(self) -> str:
        return min(self.strides, key=self.strides.__getitem__, default="")

    def window(self, shape: tuple[int, ...] = (), strides: tuple[int, ...] = ()) -> Window:
        return Window(self.slot, self.dtype, self.offset, shape, strides)


@dataclass(frozen=True, slots=True)
class Step:
    inputs: tuple[View, ...]
    output: frozenset[str]
    target: View | None  # Where the last step should write, if it can.


class Builder:
    """Collects the operations of a program, and places its buffers in the workspace."""

    def __init__(
        self, problem: Problem, dtype: torch.dtype, usual: dict[str, int] | None = None
    ) -> None:
        self.problem = problem
        self.dtype = dtype
        self.rates = rates_of(problem, dtype)
        self.sizes = problem.sizes
        self._usual = usual or problem.sizes
        self.result_slot = len(problem.operands)
        self.operations: list[Operation] = []
        self.buffers: list[tuple[frozenset[str], int]] = []
        self.copied_bytes = 0
        self.workspace_bytes = 0
        self.hidden_bytes = 0  # The most that a torch operator allocates for itself.
        self.lifetimes: dict[str, int] = {}  # A label with a higher number is needed for longer.
        # What a kernel must save in each call to be worth building, in seconds.
        self.price_of: Callable[[Kernel], float] = lambda kernel: 0.0
        self.floor = 0  # The buffers below this byte stay, for every piece to read.
        self._taken: list[tuple[int, int]] = []  # The start and the end of each live buffer.

    def fork(self) -> "Builder":
        """A builder for trying a step: the same live buffers, and no operations yet."""
        fork = copy.copy(self)
        fork.operations, fork.buffers, fork.copied_bytes = [], [], 0
        fork._taken = list(self._taken)
        return fork

    def for_piece(self, sizes: dict[str, int]) -> "Builder":
        """A builder for what one thread does for one piece, with buffers above all of these."""
        piece = self.fork()
        piece.problem = replace(self.problem.cut(sizes), threads=1)
        piece.rates, piece.sizes = rates_of(piece.problem, self.dtype), piece.problem.sizes
        piece._usual = {x: min(n, sizes.get(x, n)) for x, n in self._usual.items()}
        piece.floor, piece._taken = self.workspace_bytes, [(0, self.workspace_bytes)]
        return piece

    def program(self) -> Program:
        lists = tuple(self.operations), (), tuple(self.buffers)
        sizes = self.copied_bytes, self.workspace_bytes, self.hidden_bytes
        return Program(self.problem, self.dtype, *lists, *sizes)

    def emit(self, operation: Operation) -> None:
        self.operations.append(operation)

    def count(self, labels: Iterable[str]) -> int:
        return math.prod([self.sizes[label] for label in labels])

    def usual_count(self, labels: Iterable[str]) -> int:
        """`count` at the sizes that the plan was tuned on. Choices by this hold for its bucket."""
        return math.prod([self._usual.get(label) or self.sizes[label] for label in labels])

    def room(self, dim: Dim, is_general: bool) -> int:
        """The size that a tile must fit: the dimension's own, or the least of its bucket."""
        if not (is_general and dim.labels):
            return dim.size
        return min(dim.size, math.prod([bucket(self._usual[x]) // 2 + 1 for x in dim.labels]))

    def new(self, order: Sequence[str], dtype: torch.dtype | None = None) -> View:
        """A dense buffer with its labels in `order`, outermost first."""
        dtype = dtype or self.dtype
        strides, elements = {}, 1
        for label in reversed(order):
            strides[label] = elements
            elements *= self.sizes[label]
        view = self.scratch(elements, dtype, frozenset(order))
        return View(view.slot, strides, dtype, view.offset)

    def scratch(self, elements: int, dtype: torch.dtype, labels: frozenset[str]) -> View:
        """Room in the first gap that is large enough. It shrinks when `labels` are split."""
        nbytes = elements * dtype.itemsize
        nbytes += -nbytes % ALIGNMENT
        start = 0
        for taken, end in sorted(self._taken):
            if taken - start >= nbytes:
                break
            start = end
        self._taken.append((start, start + nbytes))
        self.workspace_bytes = max(self.workspace_bytes, start + nbytes)
        self.buffers.append((labels, nbytes))
        slot = self.result_slot + (1 if dtype == self.dtype else 2)
        return View(slot, {}, dtype, start // dtype.itemsize)

    def keep_margin(self, nbytes: int) -> None:
        """Let a kernel read so far beyond any live buffer."""
        ends = [end + nbytes for _, end in self._taken]
        self.workspace_bytes = max([self.workspace_bytes, *ends])

    def by_lifetime(self, labels: Iterable[str]) -> list[str]:
        return sorted(labels, key=lambda x: (self.lifetimes.get(x, 0), self._usual[x], x))

    def free(self, *views: View) -> None:
        for view in views:
            start = view.offset * view.dtype.itemsize
            if view.slot > self.result_slot and start >= self.floor:
                self._taken.remove(next(x for x in self._taken if x[0] == start < x[1]))

    def dims(self, order: Sequence[str], views: Sequence[View]) -> list[Dim]:
        """Merge neighbours in `order` wherever every view allows. An absent label has stride 0."""
        dims: list[Dim] = []
        for label in reversed(order):
            size, strides = self.sizes[label], tuple([v.strides.get(label, 0) for v in views])
            if dims and strides == tuple([s * dims[-1].size for s in dims[-1].strides]):
                inner = dims.pop()
                dims.append(
                    Dim(inner.label, inner.size * size, inner.strides, label + inner.labels)
                )
            else:
                dims.append(Dim(label, size, strides, label))
        return dims[::-1]

    def windows(self, order: Sequence[str], views: Sequence[View]) -> list[Window]:
        """The views as tensors of one shape, expanded where they lack a label."""
        dims = self.dims(order, views)
        shape = tuple([dim.size for dim in dims])
        return [
            view.window(shape, tuple([dim.strides[i] for dim in dims]))
            for i, view in enumerate(views)
        ]

    def copy(self, source: View, target: View) -> View:
        """Copy, convert and broadcast `source` into `target`, and free it."""
        self.emit(Copy(*self.windows(target.order(target.strides), (source, target))))
        self.copied_bytes += self.count(target.strides) * target.dtype.itemsize
        self.free(source)
        return target

    def converted(self, view: View, dtype: torch.dtype | None = None) -> View:
        """A copy of `view` in its own order, by default in the working dtype."""
        return self.copy(view, self.new(view.order(view.strides), dtype))
