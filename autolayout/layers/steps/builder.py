"""What the lowerings of a step build with: views of buffers, which go by labels.

Take `ij,jk->ik` at sizes 2, 3 and 4, where the second operand is transposed. Its step is

    inputs  View(slot 0, {i: 3, j: 1}), View(slot 1, {j: 1, k: 3})
    target  View(slot 2, {i: 4, k: 1})

A lowering that wants that operand row-major asks for `new(["j", "k"])`. It gets View(slot 3,
{j: 4, k: 1}), a new temporary buffer, and `copy` emits the `Copy` that fills it. Operations
know no labels, so `dims` merges those that are neighbours in every view, and `windows` turns the
views into shapes and strides. Here nothing merges: the copy is from strides (1, 3) to (4, 1), at
shape (3, 4).
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from autolayout.engine.spec.tensors import bucket
from autolayout.errors import UnfitPlanError
from autolayout.layers.lowering import Lowering
from autolayout.layers.steps.variant import Variant
from autolayout.program.arena import ALIGNMENT
from autolayout.program.builder import Builder
from autolayout.program.costs import Rates
from autolayout.program.operations import Copy, Dim, Kernel, Operation
from autolayout.program.program import Program
from autolayout.program.windows import Window

SPARE_LABEL = "#"  # For a dimension that a lowering adds; no equation has it.


@dataclass(frozen=True, slots=True)
class View:
    """Part of a slot. Labels of size 1 are absent."""

    slot: int
    strides: dict[str, int]
    dtype: torch.dtype

    def order(self, labels: Iterable[str]) -> list[str]:
        """`labels`, outermost in memory first."""
        return sorted(sorted(labels), key=self.strides.__getitem__, reverse=True)

    def innermost(self) -> str:
        return min(self.strides, key=self.strides.__getitem__, default="")

    def window(self, shape: tuple[int, ...] = (), strides: tuple[int, ...] = ()) -> Window:
        return Window(self.slot, self.dtype, 0, shape, strides)


@dataclass(frozen=True, slots=True)
class Step:
    inputs: tuple[View, ...]
    output: frozenset[str]
    target: View | None  # Where the last step should write, if it can.


@dataclass
class StepBuilder:
    """Adds the steps of a contraction to a program whose first slots are operands and result."""

    program: Builder
    lowerings: dict[str, Lowering]  # The target's.
    sizes: dict[str, int]
    usual: dict[str, int]  # The sizes that the plan was tuned on.
    result: View
    stored_dtype: torch.dtype  # What the operands are converted to first.
    dtype: torch.dtype  # What the steps compute in.
    rates: Rates
    lazy: frozenset[int]  # The slots of operands that are conjugate or negative views.
    is_piece: bool = False  # It builds what one thread does for one piece of the result.
    buffers: list[tuple[frozenset[str], int]] = field(default_factory=list)  # Labels and bytes.
    copied_bytes: int = 0
    hidden_bytes: int = 0  # The most that a torch operator allocates for itself.
    # A label with a higher number is needed for longer.
    lifetimes: dict[str, int] = field(default_factory=dict)
    # What a kernel must save in each call to be worth building, in seconds.
    price_of: Callable[[Kernel], float] = lambda kernel: 0.0

    def fork(self) -> "StepBuilder":
        """A builder for trying a step: the same buffers, and no operations yet."""
        fork = copy.copy(self)
        fork.program, fork.buffers, fork.copied_bytes = self.program.fork(), [], 0
        return fork

    def emit(self, operation: Operation) -> None:
        self.program.emit(operation)

    def lower(self, step: Step, variant: Variant) -> View:
        """Adds a step, and returns its output. For any variant at all, that is right or it raises
        `UnfitPlanError`."""
        if variant.lowering not in self.lowerings:
            raise UnfitPlanError("there is no such kernel")
        return self.lowerings[variant.lowering].emit(self, step, variant)

    def finish(self, name: str = "") -> Program:
        program = self.program.finish([self.program.whole(self.result.slot)], name)
        return program._replace(made_bytes=self.hidden_bytes) if self.hidden_bytes else program

    def count(self, labels: Iterable[str]) -> int:
        return math.prod([self.sizes[label] for label in labels])

    def usual_count(self, labels: Iterable[str]) -> int:
        """`count` at the sizes that the plan was tuned on. Choices by this hold for its bucket."""
        return math.prod([self.usual.get(label) or self.sizes[label] for label in labels])

    def room(self, dim: Dim, is_general: bool) -> int:
        """The size that a tile must fit: the dimension's own, or the least of its bucket."""
        if not (is_general and dim.labels):
            return dim.size
        return min(dim.size, math.prod([bucket(self.usual[x]) // 2 + 1 for x in dim.labels]))

    def new(self, order: Sequence[str], dtype: torch.dtype | None = None) -> View:
        """A dense buffer with its labels in `order`, outermost first."""
        dtype = dtype or self.dtype
        strides, elements = {}, 1
        for label in reversed(order):
            strides[label] = elements
            elements *= self.sizes[label]
        return View(self.scratch(elements, dtype, frozenset(order)).slot, strides, dtype)

    def scratch(self, elements: int, dtype: torch.dtype, labels: frozenset[str]) -> View:
        """A buffer that shrinks when `labels` are split."""
        nbytes = elements * dtype.itemsize
        self.buffers.append((labels, nbytes + -nbytes % ALIGNMENT))
        return View(self.program.new((elements,), dtype).slot, {}, dtype)

    def by_lifetime(self, labels: Iterable[str]) -> list[str]:
        return sorted(labels, key=lambda x: (self.lifetimes.get(x, 0), self.usual[x], x))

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

    def windows(self, order: Sequence[str], views: Sequence[View]) -> Any:
        """The views as tensors of one shape, expanded where they lack a label."""
        dims = self.dims(order, views)
        shape = tuple([dim.size for dim in dims])
        strides = [tuple([dim.strides[i] for dim in dims]) for i in range(len(views))]
        return tuple(map(View.window, views, [shape] * len(views), strides))

    def copy(self, source: View, target: View) -> View:
        """Copy, convert and broadcast `source` into `target`."""
        self.emit(Copy(self.windows(target.order(target.strides), (source, target))))
        self.copied_bytes += self.count(target.strides) * target.dtype.itemsize
        return target

    def in_working_dtype(self, view: View) -> View:
        return view if view.dtype == self.dtype else self.converted(view, self.dtype)

    def converted(self, view: View, dtype: torch.dtype) -> View:
        """A copy of `view` in its own order."""
        return self.copy(view, self.new(view.order(view.strides), dtype))
