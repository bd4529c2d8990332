"""What lowerings build with: views of buffers, operations on them, and their cost."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

from autolayout.contraction.planning.costs import rates_of
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.recipe import Variant
from autolayout.contraction.runtime.kept_memory import ALIGNMENT
from autolayout.hardware.allocation import copy_into
from autolayout.kernels.toolchain import Source
from autolayout.profiling import logger, named_range

# The operands, the result, and the workspace in the working dtype and in the problem's.
Slots = list[Tensor]
Operation = Callable[[Slots], object]
Getter = Callable[[Slots], Tensor]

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


@dataclass(frozen=True, slots=True)
class Step:
    inputs: tuple[View, ...]
    output: frozenset[str]
    target: View | None  # Where the last step should write, if it can.


@dataclass(frozen=True, slots=True)
class Dim:
    """Labels that merge into one dimension in each of some views. `label` is the innermost."""

    label: str
    size: int
    strides: tuple[int, ...]


class Builder:
    """Collects the operations of a program, and places its buffers in the workspace."""

    def __init__(self, problem: Problem, dtype: torch.dtype) -> None:
        self.problem = problem
        self.dtype = dtype
        self.rates = rates_of(problem, dtype)
        self.sizes = problem.sizes
        self.result_slot = len(problem.operands)
        self.operations: list[Operation] = []
        self.sources: list[Source] = []  # Of the kernels that the operations need.
        self.steps: list[Variant] = []
        self.buffers: list[tuple[frozenset[str], int]] = []
        # The whole program as one torch call that allocates the result, if it is one.
        self.shortcut: Callable[[Sequence[Tensor]], Tensor] | None = None
        self.seconds = 0.0
        self.copied_bytes = 0
        self.workspace_bytes = 0
        self.hidden_bytes = 0  # The most that a torch operator allocates for itself.
        self._taken: dict[int, int] = {}  # The end of each live buffer, by its start.

    def fork(self) -> "Builder":
        """A builder for trying a step: the same live buffers, and no operations yet."""
        fork = copy.copy(self)
        fork.operations, fork.sources, fork.steps, fork.buffers = [], [], [], []
        fork.seconds, fork.copied_bytes = 0.0, 0
        fork._taken = dict(self._taken)
        return fork

    def count(self, labels: Iterable[str]) -> int:
        return math.prod([self.sizes[label] for label in labels])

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
        for taken, end in sorted(self._taken.items()):
            if taken - start >= nbytes:
                break
            start = end
        self._taken[start] = start + nbytes
        self.workspace_bytes = max(self.workspace_bytes, start + nbytes)
        self.buffers.append((labels, nbytes))
        slot = self.result_slot + (1 if dtype == self.dtype else 2)
        return View(slot, {}, dtype, start // dtype.itemsize)

    def free(self, *views: View) -> None:
        for view in views:
            if view.slot > self.result_slot:
                del self._taken[view.offset * view.dtype.itemsize]

    def emit(self, operation: Operation, seconds: float) -> None:
        self.operations.append(operation)
        self.seconds += seconds

    def dims(self, order: Sequence[str], views: Sequence[View]) -> list[Dim]:
        """Merge neighbours in `order` wherever every view allows. An absent label has stride 0."""
        dims: list[Dim] = []
        for label in reversed(order):
            size, strides = self.sizes[label], tuple([v.strides.get(label, 0) for v in views])
            if dims and strides == tuple([s * dims[-1].size for s in dims[-1].strides]):
                dims[-1] = Dim(dims[-1].label, dims[-1].size * size, dims[-1].strides)
            else:
                dims.append(Dim(label, size, strides))
        return dims[::-1]

    def getter(self, view: View, shape: tuple[int, ...], strides: tuple[int, ...]) -> Getter:
        """A function from the slots to `view` as a tensor of this shape."""
        slot, offset = view.slot, view.offset
        if slot > self.result_slot:
            return lambda slots: slots[slot].as_strided(shape, strides, offset)
        held = self.problem.result if slot == self.result_slot else self.problem.operands[slot]
        if held.shape == shape and held.strides == strides:
            return itemgetter(slot)
        return lambda slots: slots[slot].as_strided(shape, strides)

    def getters(self, order: Sequence[str], views: Sequence[View]) -> list[Getter]:
        """The views as tensors of one shape, expanded where they lack a label."""
        dims = self.dims(order, views)
        shape = tuple(dim.size for dim in dims)
        return [
            self.getter(view, shape, tuple(dim.strides[i] for dim in dims))
            for i, view in enumerate(views)
        ]

    def pass_seconds(self, order: Sequence[str], views: Sequence[View]) -> float:
        """An elementwise torch operator over `order`: short rows and strided reads are slow."""
        dims = self.dims(order, views)
        seconds = self.rates.call * (1 + len(views))
        seconds += sum(self.count(view.strides) for view in views) / self.rates.elements
        if dims and self.problem.device.type == "cpu":
            per_element = 8e-9 / dims[-1].size + (0.8e-9 if max(dims[-1].strides) > 1 else 0.1e-9)
            seconds += self.count(order) * per_element / self.problem.threads
        return seconds

    def copy(self, source: View, target: View) -> View:
        """Copy, convert and broadcast `source` into `target`, and free it."""
        order = target.order(target.strides)
        to, read = self.getters(order, (target, source))
        nbytes = self.count(order) * target.dtype.itemsize
        name = self.problem.equation.text

        def operation(slots: Slots) -> None:
            if logger.isEnabledFor(logging.DEBUG):
                logger.debug("%s: copy of %d bytes", name, nbytes)
            with named_range("copy"):
                copy_into(to(slots), read(slots))

        self.emit(operation, self.pass_seconds(order, (target, source)))
        self.copied_bytes += nbytes
        self.free(source)
        return target

    def converted(self, view: View, dtype: torch.dtype | None = None) -> View:
        """A copy of `view` in its own order, by default in the working dtype."""
        return self.copy(view, self.new(view.order(view.strides), dtype))


def offsets(dims: Sequence[Dim], bases: list[int]) -> list[list[int]]:
    """For each index of `dims`, its offset in each view."""
    found = [bases]
    for dim in dims:
        found = [
            [at + i * stride for at, stride in zip(start, dim.strides, strict=True)]
            for start in found
            for i in range(dim.size)
        ]
    return found
