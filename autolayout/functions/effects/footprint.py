"""Predicting the working memory of a call without making it."""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autolayout.functions.effects.snapshot import Snapshot
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.runtime import copies
from autolayout.interrupts import own
from autolayout.spec.containers import tensors_in
from autolayout.spec.reach import reach_of
from autolayout.torch_private import faking_tensors, storage_id, watching_operators

_KEPT_SIZE = 16  # Smaller dimensions, such as kernels and coordinates, mean something as they are.
_SMALLEST = 4
_SMALL_ENOUGH_BYTES = 64 << 20
_BLIND_DIVISOR = 16


def result_bytes(result: Any) -> int:
    strided = [t for t in tensors_in(result) if t.layout is torch.strided]
    return sum({storage_id(t): t.untyped_storage().nbytes() for t in strided}.values())


class _Meter:
    """Counts the bytes of the storages that operators make, while they live."""

    def __init__(self) -> None:
        self.live: dict[int, int] = {}
        self.now = self.peak = 0

    def __call__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if operator.is_view:
            return result
        given = {storage_id(tensor) for tensor in tensors_in((args, kwargs))}
        for tensor in tensors_in(result):
            key = storage_id(tensor)
            if key not in given and key not in self.live:
                storage = tensor.untyped_storage()
                self.live[key] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, key)
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int) -> None:
        self.now -= self.live.pop(key)

    def working_bytes(self, result: Any) -> int:
        kept = {storage_id(tensor) for tensor in tensors_in(result)}
        return self.peak - sum(self.live.get(key, 0) for key in kept)


def predict(function: Function, call: Invocation) -> int | None:
    """The bytes that a call allocates apart from its result. None if it needs real values."""
    given = [value for value in (*call.args, *call.kwargs.values()) if callable(value)]
    snapshot = Snapshot(reach_of(function, *given).bindings, call, save_values=True)
    snapshot.watch_global_generators(())
    if snapshot.iterator or snapshot.distributed:
        return None
    meter = _Meter()
    try:
        with faking_tensors() as fake:
            stand_in = call.swapped({id(tensor): fake(tensor) for tensor in call.tensors})
            with watching_operators(meter):
                return meter.working_bytes(stand_in.apply(function))
    except own(Exception):
        return None
    finally:
        torch.clear_autocast_cache()  # It may hold fake casts of real weights.
        if not snapshot.undo():
            snapshot.restore_python()


def measure(function: Function, call: Invocation) -> int:
    """What `predict` would say, from a real run."""
    meter = _Meter()
    with watching_operators(meter):
        return meter.working_bytes(call.apply(function))


@dataclass(frozen=True)
class Shrinking:
    """Divides some sizes, wherever they occur, so that equal sizes stay equal."""

    sizes: frozenset[int]
    divisor: int

    def size(self, size: int) -> int:
        return max(-(-size // self.divisor), _SMALLEST) if size in self.sizes else size

    @property
    def volume(self) -> int:
        return math.prod(map(self.size, self.sizes))

    def doubled(self) -> "Shrinking":
        return Shrinking(self.sizes, self.divisor * 2)

    def apply(self, call: Invocation) -> Invocation:
        """The call on a corner of each tensor, in memory of its own and in the same order."""
        return call.swapped({id(tensor): self._corner(tensor) for tensor in call.tensors})

    def _corner(self, tensor: Tensor) -> Tensor:
        shape = [self.size(size) for size in tensor.shape]
        if shape == list(tensor.shape):
            return tensor
        steps = zip(shape, tensor.stride(), strict=True)
        corner = tensor.detach()[tuple(slice(size if step else 1) for size, step in steps)]
        copy = copies.copy_into(corner, copies.order_of(tensor), "a corner of an argument")
        return copy.expand(shape).detach().requires_grad_(tensor.requires_grad)

    def extrapolate(self, here: int, at_double: int) -> int:
        """Bytes at full size, by the power law through those at this and the doubled divisor."""
        ratio = self.volume / self.doubled().volume
        power = 1.0
        if ratio > 1 and at_double > 0:
            power = math.log(max(here / at_double, 1), ratio)
        return int(here * (math.prod(self.sizes) / self.volume) ** power)


def shrinkings(function: Function, call: Invocation, allowed: int) -> Iterator[Shrinking]:
    """Ways to make a call small, to be tried in turn: a size may be tied to a weight's."""
    sizes = sorted({n for t in call.tensors for n in t.shape if n > _KEPT_SIZE}, reverse=True)
    groups = [sizes, *([size] for size in sizes)] if len(sizes) > 1 else [sizes]
    for group in filter(None, groups):
        shrinking = Shrinking(frozenset(group), 2)
        while shrinking.doubled().doubled().volume < shrinking.doubled().volume:
            need = predict(function, _hollow(shrinking, call))
            if need is None and shrinking.divisor >= _BLIND_DIVISOR:
                break
            if need is not None and need <= min(allowed // 4, _SMALL_ENOUGH_BYTES):
                break
            shrinking = shrinking.doubled()
        if (predict(function, _hollow(shrinking, call)) or 0) <= allowed:
            yield shrinking


def _hollow(shrinking: Shrinking, call: Invocation) -> Invocation:
    """The shrunken call as views, which cost no memory."""
    corners = {id(t): t[tuple(slice(shrinking.size(n)) for n in t.shape)] for t in call.tensors}
    return call.swapped(corners)
