"""Decides which values are stored, and makes the nests that compute them.

A value is stored when something other than a nest reads it, or when a nest would compute it too
often. Values of one shape that are needed at the same time share a nest.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from autolayout.layers.fused import arithmetic
from autolayout.layers.fused.nest import Address, Index, Nest, addresses_of, key_of
from autolayout.layers.fused.overlap import is_same, may_overlap
from autolayout.layers.fused.values import (
    ROUND_TRIP,
    TINY,
    Joined,
    Reduced,
    StoreFirstError,
    Value,
    Viewed,
    Walk,
    below,
    total_cost,
)
from autolayout.program.builder import Builder
from autolayout.program.windows import Window, broadcast, sliced

MAX_TERMS = 1000  # The compiler takes about a second for so many.
_MAX_VALUES = 128  # A walk recurses through them.
_MAX_UNROLLED = TINY * TINY
_MAX_GROWTH = 4  # Beyond this, a value is a broadcast of small ones, and is better computed again.

Task = tuple[Value, Window]  # A value, and where it goes. It is broadcast to that.


def is_too_large(values: Iterable[Value], own_only: bool = False) -> bool:
    """For one nest. With `own_only`, even if their inputs are stored."""
    parts = [x for x in below(values, lambda x: own_only or _is_sum(x)) if x.window is None]
    return (
        len(parts) > _MAX_VALUES or sum([x.terms * _unrolled(x.shape) for x in parts]) > MAX_TERMS
    )


def _unrolled(shape: Sequence[int]) -> int:
    return min(math.prod([size for size in shape if size <= TINY]), _MAX_UNROLLED)


def _is_sum(value: Value) -> bool:
    return type(value) is Reduced and value.window is None


class Storer:
    def __init__(
        self, builder: Builder, emit: Callable[[Nest], Any], live: Callable[[], list[Value]]
    ) -> None:
        """`live` gives the values that later operators read."""
        self._builder, self._emit, self._live = builder, emit, live
        self._waiting: list[Value] = []  # Their nests need other values to be stored first.

    def store(self, values: Iterable[Value], is_inner: bool = False) -> None:
        """Give each a window in the plain call's order or, if only nests read it, in the best."""
        values = [x for x in dict.fromkeys(values) if x.window is None]
        if views := [x for x in values if type(x) is Viewed]:
            sources = [x.inputs[0] if type(x) is Viewed else x for x in values]
            self.store(sources, is_inner)
            for view in views:
                view.window = view.of(view.inputs[0].window)  # type: ignore[arg-type]
            return
        self._waiting += values
        for value in filter(_is_sum, values):
            self._store_sums(value)  # type: ignore[arg-type]
        for value in values:
            if type(value) is Joined and value.window is None:
                self._store_joined(value)
        tasks = [(x, self._room(x, is_inner)) for x in values if x.window is None]
        self._compute(tasks, is_kept=True)
        del self._waiting[len(self._waiting) - len(values) :]

    def write(self, tasks: Sequence[Task]) -> None:
        """Compute values into given windows. One value may also read the buffer that it goes to."""
        self._waiting += [value for value, _ in tasks]
        self._compute(tasks, is_kept=False)
        del self._waiting[len(self._waiting) - len(tasks) :]

    def _room(self, value: Value, is_inner: bool) -> Window:
        """A batch of tiny matrices lies innermost."""
        order = sorted(value.order, key=lambda dim: is_inner and value.shape[dim] > TINY)
        return self._builder.new(value.shape, value.dtype, tuple(order))

    def _store_joined(self, value: Joined) -> None:
        out, tasks, start = self._room(value, False), [], 0
        for part in value.inputs:
            tasks.append((part, sliced(out, value.dim, start, part.shape[value.dim])))
            start += part.shape[value.dim]
        self.write(tasks)
        value.window = out

    def _store_sums(self, first: Reduced) -> None:
        """With those of the same shape that wait for nothing, as the three parts of a force do."""

        def kind(x: Any) -> Hashable:
            return x.name, x.dims, x.precision, key_of(x.inputs[0].shape)

        known = [x for x in below([first, *self._waiting, *self._live()]) if _is_sum(x)]
        sums: list[Value] = [first]
        for other in known:
            is_ready = other is not first and not any(map(_is_sum, below(other.inputs)))
            if is_ready and kind(other) == kind(first):
                sums += [other] * (not is_too_large([x.inputs[0] for x in (*sums, other)]))
        self._store_shared([x.inputs[0] for x in sums], sums, None)
        self._run([(x, self._room(x, False)) for x in sums], is_kept=True)

    def _compute(self, tasks: Sequence[Task], is_kept: bool) -> None:
        """`is_kept`: each window becomes that of its value."""
        groups: dict[Hashable, list[list[Task]]] = defaultdict(lambda: [[]])
        for value, window in tasks:
            alike = groups[key_of(window.shape), value.precision]
            if alike[-1] and is_too_large([value, *(x for x, _ in alike[-1])]):
                alike.append([])
            alike[-1].append((value, window))
        for group in itertools.chain(*groups.values()):
            values = [value for value, _ in group]
            more = self._store_shared(values, values, group[0][1].shape if is_kept else None)
            self._run([*group, *((x, self._room(x, True)) for x in more)], is_kept)

    def _store_shared(
        self, roots: list[Value], done: Sequence[Value], shape: Sequence[int] | None
    ) -> list[Value]:
        """Store the dear parts of `roots` that others need too. Returns those of this `shape`."""
        parts = {x for x in below(roots, _is_sum) if x.window is None and x.cost} - set(done)
        others = below([*self._waiting, *self._live()], lambda x: x in parts or x in done)
        shared = [x for x in others if x in parts and total_cost(x) > ROUND_TRIP and _is_lean(x)]
        precision = roots[0].precision
        alike = [x for x in shared if x.shape == shape and x.precision == precision]
        self.store([x for x in shared if x not in alike], is_inner=True)
        return alike

    def _run(self, tasks: list[Task], is_kept: bool) -> None:
        while True:
            for value, window in tasks if not is_kept else ():
                if value.window and self._copies(broadcast(value.window, window.shape), window):
                    tasks = [task for task in tasks if task[1] is not window]
            if not (tasks := [x for x in tasks if not (is_kept and x[0].window)]):
                return
            try:
                nest = _best_nest(tasks, is_kept)
            except StoreFirstError as error:
                self.store([error.value], is_inner=True)
                continue
            if not is_kept and _has_conflict(nest):
                self._set_aside([value for value, _ in tasks])
                continue
            self._emit(nest)
            for value, window in tasks if is_kept else ():
                value.window = window
            return

    def _copies(self, source: Window, target: Window) -> bool:
        """Whether a copy of the builder's has done the task."""
        if is_same(source, target):
            return True
        if source.dtype != target.dtype or may_overlap(source, target):
            return False
        self._builder.copy(source, target)
        return True

    def _set_aside(self, values: list[Value]) -> None:
        """Give each memory of its own."""
        for value in values:
            room = self._room(value, False)
            self._run([(value, room)], is_kept=False)
            value.window = room

    def protect(self, target: Window, written: Value) -> None:
        """Before a value is written, set aside each live one that still needs what is there."""

        def needs(value: Value) -> bool:
            return any(x.window and may_overlap(x.window, target) for x in below([value]))

        self._waiting.append(written)
        self.store([x for x in self._live() if needs(x)])
        self._set_aside([x for x in dict.fromkeys(self._live()) if needs(x)])
        self._waiting.pop()


def _is_lean(value: Value) -> bool:
    leaves = [x.elements() for x in below([value]) if x.window]
    return any(value.elements() <= _MAX_GROWTH * elements for elements in leaves)


def _best_nest(tasks: list[Task], is_kept: bool) -> Nest:
    """Tiny dimensions are unrolled if that shares work, or if one would be the innermost loop."""
    value, window = tasks[0]
    order = sorted(range(len(window.shape)), key=lambda dim: -window.strides[dim])
    dims = [dim for dim in order if window.shape[dim] > 1]
    tiny, count = list[int](), 1
    for dim in reversed(dims):
        if window.shape[dim] <= TINY and count * window.shape[dim] <= _MAX_UNROLLED:
            tiny, count = [*tiny, dim], count * int(window.shape[dim])
    is_sum = is_kept and type(value) is Reduced
    if not tiny or (tiny == dims[::-1] and not is_sum):
        return _nest(tasks, dims, [], is_sum)
    try:
        nest = _nest(tasks, dims, [], is_sum)
        if nest.sizes[-1 - nest.summed] > TINY:
            return nest
    except StoreFirstError:
        pass
    return _nest(tasks, [dim for dim in dims if dim not in tiny], tiny, is_sum)


def _nest(tasks: list[Task], dims: list[int], unrolled: list[int], is_sum: bool) -> Nest:
    """With a loop for each of `dims`, and then for each that is summed."""
    first: Any = tasks[0][0]
    shape = first.inputs[0].shape if is_sum else tasks[0][1].shape
    summed = [dim for dim in first.inputs[0].order if dim in first.dims] if is_sum else []
    loops = [*dims, *summed]
    sizes = [shape[dim] for dim in loops]
    precision = first.precision or torch.float32
    walk, results = Walk(sizes, precision), list[tuple[int, Address]]()
    for turn in itertools.product(*[range(shape[dim]) for dim in unrolled]):
        starts = dict(zip(unrolled, turn, strict=True))
        index = tuple(
            [
                Index(starts.get(dim, 0), tuple([int(dim == x) for x in loops]))
                for dim in range(len(shape))
            ]
        )
        kept = [walk.constant(0) if dim in summed else at for dim, at in enumerate(index)]
        for value, window in tasks:
            made = walk.read(value.inputs[0] if is_sum else value, index, is_result=not is_sum)
            parts = arithmetic.parts_of(arithmetic.converted(made, window.dtype, walk.terms))
            addresses = addresses_of(window, kept, len(loops))
            results += zip([x.at for x in parts], addresses, strict=True)
    terms = tuple(walk.terms.listed), tuple(results)
    nest = Nest(precision, tuple(sizes), *terms, len(summed), first.name if is_sum else "sum")
    return nest.simplified()


def _has_conflict(nest: Nest) -> bool:
    """Whether one turn may load what another stores."""

    def window(address: Address) -> Window:
        return Window(address.slot, address.dtype, address.at.start, nest.sizes, address.at.steps)

    stores = list(map(window, nest.stores()))
    for load in nest.loads():
        own = [x for x in stores if x.slot == load.slot]
        if own and load.at.jumps:
            return True
        read = window(load)
        if not any(is_same(read, x) for x in own) and any(may_overlap(read, x) for x in own):
            return True
    return False
