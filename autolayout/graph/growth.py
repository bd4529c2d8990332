"""Gives a graph the memory of the tensors that it appends to, such as a cache's keys.

The plain `cat([past, new])` copies the past. Here its result may be a longer window on the past's
own memory, if that has room. Say that two heads have three rows each, and room for five:

    past    a a a . . b b b . .
    result  a a a A . b b b B .

That is right as long as nobody else can see the memory. So the past must be the only tensor on its
storage, and must be gone once the step has ended. Otherwise the result gets a copy after all.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autolayout.graph.sizes import Sizes
from autolayout.support.interrupts import finishing
from autolayout.support.tables import BoundedTable
from autolayout.torch_api.tensors import (
    empty_on_host,
    holders_of,
    reinterpreted,
    storage_id,
    weak_storage,
)

# A smaller tensor is copied, which takes no longer than making sure that it need not be.
SHARED_FROM_BYTES = 1 << 13
_LEAST_ROOM = 64  # Rows.

_thread = threading.local()
# By `storage_id`: the results of steps that have dropped their past. Only those get room, which
# would be wasted where the caller keeps the past, or copies the cache as a beam search does.
_growing: BoundedTable[bool] = BoundedTable(1024)


@dataclass(frozen=True)
class Group:
    """Appends of one shape. They add these arguments to the graph's own, in this order:

    whether the pasts must be copied, the results' strides before `dim`, and for each its result
    and, if there is a `kept`, the tail of that.
    """

    pasts: tuple[int | None, ...]  # Positions.
    dim: int
    shape: tuple[Any, ...]
    dtype: torch.dtype
    kept: Any  # How many of the last rows the caller gets, if not all.
    may_share: bool  # The capture takes a past with room.


@dataclass
class _Made:
    """Of a group in a step."""

    group: Group
    results: list[Tensor]
    first_past: Any  # A weak reference to its storage, if it was copied.


@dataclass(frozen=True)
class Growth:
    groups: tuple[Group, ...]
    symbols: dict[str, int]  # Those of the capture.

    def extended(self, args: Sequence[Any]) -> list[Any]:
        sizes, extended = Sizes({name: args[at] for name, at in self.symbols.items()}), list(args)
        noted = getattr(_thread, "made", None)
        for group in self.groups:
            shape, dim = sizes.values(group.shape), group.dim
            is_large = math.prod(shape) * group.dtype.itemsize >= SHARED_FROM_BYTES
            may_share = noted is not None and group.may_share and is_large
            pasts = [args[at] for at in group.pasts if at is not None and may_share]
            wholes = _in_place(pasts, shape, dim) if pasts else None
            if copies := wholes is None:
                has_room = bool(pasts) and storage_id(pasts[0]) in _growing
                wholes = _new(len(group.pasts), shape, dim, group.dtype, has_room)
            strides, results = wholes[0].stride(), wholes
            extended += int(copies), *strides[:dim]
            if group.kept is None:
                extended += wholes
            else:
                tail = (*shape[:dim], kept := sizes.value(group.kept), *shape[dim + 1 :])
                start = (shape[dim] - kept) * strides[dim]
                results = [reinterpreted(x, tail, strides, start) for x in wholes]
                extended += [x for pair in zip(wholes, results, strict=True) for x in pair]
            if noted is not None and pasts:
                noted.append(_Made(group, results, weak_storage(pasts[0]) if copies else None))
        return extended

    @staticmethod
    def sharing(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a step, within which results may share the memory of their pasts."""
        made: list[_Made] = []
        outer = getattr(_thread, "made", None)

        def run() -> Any:
            _thread.made = made
            return step(*args, **kwargs)

        def settle() -> None:
            _thread.made = outer
            for each in made:
                _settle(each)
            whole = [each for each in made if each.group.kept is None]
            _thread.last = [(x.group.dim, list(map(weakref.ref, x.results))) for x in whole]

        return finishing(run, settle)

    def drop_room(self, inputs: Sequence[Any]) -> None:
        """Give the pasts among a call's inputs the plain step's strides."""
        for group in self.groups if inputs else ():
            for at in group.pasts if group.kept is None else ():
                _drop_room(at is not None and inputs[at], group.dim)


def drop_last_room() -> None:
    """Give what is left of this thread's last step the plain step's strides."""
    for dim, results in vars(_thread).pop("last", ()):
        for result in results:
            _drop_room(result(), dim)


def _drop_room(x: Any, dim: int) -> None:
    has_gaps = type(x) is Tensor and 0 < dim < x.dim() and x.is_cpu and not x.is_contiguous()
    if has_gaps and _room_of(x, dim) is not None and holders_of(x) == 1:
        _compact(x)


def _room_of(x: Tensor, dim: int) -> int | None:
    """The rows that its strides are for. None unless they are those of a tensor with room."""
    room = x.stride(dim - 1) // math.prod(x.shape[dim + 1 :])
    return room if x.stride() == _strides(x.shape, dim, room) else None


def _compact(x: Tensor) -> None:
    with torch.inference_mode(x.is_inference()):
        x.data = x.clone(memory_format=torch.contiguous_format)


def _in_place(pasts: list[Tensor], shape: tuple[int, ...], dim: int) -> list[Tensor] | None:
    """Each is made before its holders are counted, so that two threads cannot take one past."""
    strides, row = pasts[0].stride(), math.prod(shape[dim + 1 :])
    if (room := _room_of(pasts[0], dim)) is None:
        return None
    nbytes, wholes = math.prod(shape[:dim]) * room * row * pasts[0].itemsize, []
    for past in pasts:
        if past.stride() != strides or past.storage_offset() > (room - shape[dim]) * row:
            return None
        wholes.append(reinterpreted(past, shape, strides, 0))
        if holders_of(past, nbytes) != 2:
            return None
    return wholes


def _strides(shape: tuple[int, ...], dim: int, room: int) -> tuple[int, ...]:
    sizes = (*shape[:dim], room, *shape[dim + 1 :])
    return tuple([math.prod(sizes[at + 1 :]) for at in range(len(shape))])


def _new(
    count: int, shape: tuple[int, ...], dim: int, dtype: torch.dtype, has_room: bool
) -> list[Tensor]:
    """Room is zeroed, since whoever saves a tensor saves its whole storage."""
    rows = shape[dim]
    room = 1 << (rows + _LEAST_ROOM).bit_length() - 3  # A quarter to an eighth of the rows.
    room = -(-(rows + _LEAST_ROOM) // room) * room if has_room else rows
    strides, roomy = _strides(shape, dim, room), (*shape[:dim], room, *shape[dim + 1 :])
    made = [empty_on_host(roomy, strides, dtype) for _ in range(count)]
    for each in made if has_room else ():
        each.narrow(dim, rows, room - rows).zero_()
    return [reinterpreted(x, shape, strides, 0) for x in made] if has_room else made


def _settle(made: _Made) -> None:
    """All of a group keep one layout, since a capture has one symbol for it."""
    if made.first_past is not None:
        is_growing = made.first_past.expired()
    elif not (is_growing := all(holders_of(x) == 1 for x in made.results)):
        for result in made.results:
            _compact(result)
    if is_growing:
        _growing.remember(storage_id(made.results[0]), True)
