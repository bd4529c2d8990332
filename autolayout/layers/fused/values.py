"""Tensors that are not computed yet. Each gives its element at an index as terms of a nest."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from autolayout.layers.fused import arithmetic
from autolayout.layers.fused.arithmetic import Complex, Real
from autolayout.layers.fused.nest import Index, Jump, Terms, addresses_of, combined, key_of
from autolayout.program.windows import Window, viewed
from autolayout.support.strides import Order, order_of

TINY = 9  # A dimension up to this size may be unrolled.
ROUND_TRIP = 12  # What it costs to store a value and to load it again, in additions.

Indices = tuple[Index, ...]
# For each dimension of a view's source: the start there, and the step for each of the view's own.
Mapping = Sequence[tuple[int, Sequence[int]]]


class StoreFirstError(Exception):
    """A nest cannot compute this value in passing, or would do so too often."""

    def __init__(self, value: "Value") -> None:
        self.value = value


class _WrapsTwiceError(StoreFirstError):
    """The roll further out stores what it reads."""


class Value:
    """Once it has a `window`, it is only loaded."""

    terms = cost = 0  # Of one element, without those of its inputs.

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, order: Order, inputs: Sequence["Value"] = ()
    ) -> None:
        """`order` is that of the plain call's tensor."""
        self.shape, self.dtype, self.order, self.inputs = tuple(shape), dtype, order, inputs
        self.window: Window | None = None
        # The dtype of the arithmetic. A truth has that of what was compared, or none.
        self.precision: torch.dtype | None = None
        if dtype.is_floating_point or dtype.is_complex:
            self.precision = dtype.to_real()
        elif dtype == torch.bool:
            self.precision = next(
                (x.precision for x in inputs if not x.window and x.precision), None
            )

    @classmethod
    def stored(cls, window: Window) -> "Value":
        value = Value(window.shape, window.dtype, order_of(window.shape, window.strides))
        value.window = window
        return value

    def elements(self) -> int:
        return math.prod(self.shape)

    def at(self, index: Indices, walk: "Walk") -> Any:
        raise NotImplementedError


def below(
    values: Iterable[Value], stops: Callable[[Value], object] = lambda x: False
) -> list[Value]:
    """These and all that they are computed from, down to what is stored or `stops`."""
    found, waiting = dict[Value, None](), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found[value] = None
            waiting += () if value.window or stops(value) else value.inputs
    return list(found)


def total_cost(value: Value) -> int:
    """Of one element, with its loads."""
    return sum([1 if x.window else x.cost for x in below([value])])


class Walk:
    """Collects the terms of one nest."""

    def __init__(self, sizes: Sequence[int], precision: torch.dtype) -> None:
        self.terms, self.loops, self._precision = Terms(), len(sizes), precision
        self._turns = math.prod(sizes)
        self._known: dict[Value, dict[Hashable, Any]] = {}

    def constant(self, at: int) -> Index:
        return Index(at, (0,) * self.loops)

    def read(self, value: Value, index: Indices, is_result: bool = False) -> Any:
        """The value is broadcast to the index. Raises `StoreFirstError`."""
        pairs = zip(value.shape, index[len(index) - len(value.shape) :], strict=True)
        index = tuple([self.constant(0) if size == 1 else at for size, at in pairs])
        known = self._known.setdefault(value, {})
        if (key := key_of(index)) not in known:
            if not (value.window or is_result or self._may_compute(value, len(known) + 1)):
                raise StoreFirstError(value)
            known[key] = self._load(value.window, index) if value.window else value.at(index, self)
        return known[key]

    def _may_compute(self, value: Value, times: int) -> bool:
        """Whether computing it so many `times` in each turn costs less than storing it."""
        if value.precision not in (None, self._precision):
            return False
        if not value.cost or times * self._turns <= (elements := value.elements()) or elements == 1:
            return True
        return (times * self._turns - elements) * total_cost(value) <= ROUND_TRIP * elements

    def _load(self, window: Window, index: Indices) -> Any:
        addresses = addresses_of(window, index, self.loops)
        parts = [Real.of(self.terms, "load", source=address) for address in addresses]
        return Complex(*parts) if window.dtype.is_complex else parts[0]


class Computed(Value):
    """An operator of `arithmetic` on values and numbers, which it converts to `given` first."""

    def __init__(
        self, like: Window, name: str, operands: Sequence[Any], given: torch.dtype
    ) -> None:
        inputs = [x for x in operands if isinstance(x, Value)]
        super().__init__(like.shape, like.dtype, order_of(like.shape, like.strides), inputs)
        self._name, self._operands, self._given = name, operands, given
        self.precision = self.precision if given == torch.bool else given.to_real()
        exponent = operands[-1] if name == "pow" and type(operands[-1]) in (int, float) else None
        numbers = (*[None] * (len(operands) - 1), exponent)
        self.terms, self.cost = arithmetic.terms_of(name, numbers, given)

    def at(self, index: Indices, walk: Walk) -> Any:
        operands = list(self._operands)
        for at, operand in enumerate(operands):  # A comprehension would add a frame at each level.
            operands[at] = walk.read(operand, index) if isinstance(operand, Value) else operand
        return arithmetic.apply(self._name, operands, self._given, walk.terms)


class Viewed(Value):
    def __init__(self, source: Value, shape: Sequence[int], mapping: Mapping, order: Order) -> None:
        super().__init__(shape, source.dtype, order, [source])
        self._mapping = mapping

    def at(self, index: Indices, walk: Walk) -> Any:
        inner = [combined(start, steps, index, walk.loops) for start, steps in self._mapping]
        return walk.read(self.inputs[0], _with_single_jumps(inner, self))

    def of(self, window: Window) -> Window:
        """The same view of the source's window."""
        pairs = list(zip(self._mapping, window.strides, strict=True))
        dims = range(len(self.shape))
        strides = [sum([steps[dim] * stride for (_, steps), stride in pairs]) for dim in dims]
        return viewed(window, self.shape, strides, sum([x[0] * stride for x, stride in pairs]))


class Flipped(Value):
    def __init__(self, source: Value, dims: Sequence[int], order: Order) -> None:
        super().__init__(source.shape, source.dtype, order, [source])
        self._dims = dims

    def at(self, index: Indices, walk: Walk) -> Any:
        inner = list(index)
        for dim in self._dims:
            inner[dim] = combined(self.shape[dim] - 1, [-1], [inner[dim]], walk.loops)
        return walk.read(self.inputs[0], tuple(inner))


class Rolled(Value):
    def __init__(self, source: Value, shifts: Sequence[tuple[int, int]], order: Order) -> None:
        """Each shift comes after its dimension."""
        super().__init__(source.shape, source.dtype, order, [source])
        self._shifts = shifts

    def at(self, index: Indices, walk: Walk) -> Any:
        inner = list(index)
        for dim, shift in self._shifts:
            (start, steps, jumps), size = inner[dim], self.shape[dim]
            moving = [loop for loop, step in enumerate(steps) if step]
            if not moving:
                inner[dim] = walk.constant((start - shift) % size)
            elif jumps or len(moving) > 1 or steps[moving[0]] < 0:
                raise (_WrapsTwiceError if jumps else StoreFirstError)(self)
            else:
                behind = shift % size - start
                jump = Jump(moving[0], -(-behind // steps[moving[0]]), -size)
                inner[dim] = Index(size - behind, steps, (jump,))
        try:
            return walk.read(self.inputs[0], _with_single_jumps(inner, self))
        except _WrapsTwiceError:
            raise StoreFirstError(self.inputs[0]) from None


def _with_single_jumps(index: Sequence[Index], value: Value) -> Indices:
    """Along a diagonal, a loop could have two."""
    loops = [jump.loop for at in index for jump in at.jumps]
    if len(loops) > len(set(loops)):
        raise StoreFirstError(value)
    return tuple(index)


class Joined(Value):
    """A `cat`. A nest can read it only where that dimension is unrolled."""

    def __init__(self, like: Window, parts: Sequence[Value], dim: int) -> None:
        super().__init__(like.shape, like.dtype, order_of(like.shape, like.strides), parts)
        self.dim = dim

    def at(self, index: Indices, walk: Walk) -> Any:
        if not index[self.dim].is_constant():
            raise StoreFirstError(self)
        at = index[self.dim].start
        for part in self.inputs:
            if at < part.shape[self.dim]:
                break
            at -= part.shape[self.dim]
        return walk.read(part, (*index[: self.dim], walk.constant(at), *index[self.dim + 1 :]))


def _without(shape: Sequence[int], dims: Iterable[int]) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(shape)]


class Unrolled(Value):
    """Reduces a tiny dimension to size 1. Of two inputs, it sums the products."""

    def __init__(self, name: str, inputs: Sequence[Value], dim: int, order: Order) -> None:
        first = inputs[0]
        super().__init__(_without(first.shape, [dim]), first.dtype, order, inputs)
        self._name, self._dim, self.count = name, dim, int(first.shape[dim])
        self.terms = self.cost = self.count * (2 * len(inputs) if first.dtype.is_complex else 1)

    def at(self, index: Indices, walk: Walk) -> Any:
        read = functools.partial(self._read, index, walk)
        is_sum = self._name == "sum"
        total = arithmetic.converted(0.0, self.dtype, walk.terms) if is_sum else read(0)[0]
        add: Any = arithmetic.add_product if self.inputs[1:] else arithmetic.REDUCTIONS[self._name]
        for at in range(not is_sum, self.count):
            total = add(total, *read(at))
        return total

    def _read(self, index: Indices, walk: Walk, at: int) -> list[Any]:
        index = *index[: self._dim], walk.constant(at), *index[self._dim + 1 :]
        return [walk.read(x, index) for x in self.inputs]


class Reduced(Value):
    """Reduces some dimensions to size 1, in a nest of its own."""

    def __init__(self, name: str, source: Value, dims: tuple[int, ...], order: Order) -> None:
        super().__init__(_without(source.shape, dims), source.dtype, order, [source])
        self.name, self.dims = name, dims

    def at(self, index: Indices, walk: Walk) -> Any:
        raise StoreFirstError(self)
