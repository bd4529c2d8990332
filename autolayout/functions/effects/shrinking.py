"""Shrunken inputs, for calls that do not fit their memory limit or whose need cannot be traced."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from autolayout.functions.effects.footprint import measured_bytes, working_bytes
from autolayout.functions.effects.probe import Probe
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.runtime.copies import copy_in_order
from autolayout.hardware.devices import Backend
from autolayout.support.interrupts import suppress
from autolayout.support.strides import memory_order

_KEPT_SIZE = 16  # Smaller dimensions, such as kernels and coordinates, mean something as they are.

_SMALLEST = 4

_SMALL_ENOUGH_BYTES = 64 << 20

_BLIND_DIVISOR = 16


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
        copy = copy_in_order(corner, memory_order(tensor), "a corner of an argument")
        return copy.expand(shape).detach().requires_grad_(tensor.requires_grad)

    def extrapolate(
        self, measure: Callable[[Invocation], int | None], call: Invocation
    ) -> int | None:
        """Bytes at full size, by the power law through those at this and the doubled divisor."""
        here, at_double = measure(self.apply(call)), measure(self.doubled().apply(call))
        if here is None or at_double is None:
            return None
        ratio = self.volume / self.doubled().volume
        power = math.log(max(here / at_double, 1), ratio) if ratio > 1 and at_double > 0 else 1.0
        return int(here * (math.prod(self.sizes) / self.volume) ** power)


def shrinkings(function: Function, call: Invocation, allowed: int) -> Iterator[Shrinking]:
    """Ways to make a call small, to be tried in turn: a size may be tied to a weight's."""
    sizes = sorted({n for t in call.tensors for n in t.shape if n > _KEPT_SIZE}, reverse=True)
    groups = [sizes, *([size] for size in sizes)] if len(sizes) > 1 else [sizes]
    for group in filter(None, groups):
        shrinking = Shrinking(frozenset(group), 2)
        while shrinking.doubled().doubled().volume < shrinking.doubled().volume:
            need = working_bytes(function, _hollow(shrinking, call))
            if need is None and shrinking.divisor >= _BLIND_DIVISOR:
                break
            if need is not None and need <= min(allowed // 4, _SMALL_ENOUGH_BYTES):
                break
            shrinking = shrinking.doubled()
        if (working_bytes(function, _hollow(shrinking, call)) or 0) <= allowed:
            yield shrinking


def _hollow(shrinking: Shrinking, call: Invocation) -> Invocation:
    """The shrunken call as views, which cost no memory."""
    corners = {id(t): t[tuple(slice(shrinking.size(n)) for n in t.shape)] for t in call.tensors}
    return call.swapped(corners)


def plain_need(function: Function, call: Invocation, backend: Backend, allowed: int) -> int | None:
    """A function's working memory: predicted, or else extrapolated from small rehearsals."""
    if (need := working_bytes(function, call)) is not None:
        return need

    def rehearsed(small: Invocation) -> int | None:
        probe = Probe(function, small, backend, rehearsal=True)
        with suppress(Exception):
            if not probe.obstacle():
                return probe.run(lambda *_, **__: measured_bytes(function, probe.call))
        return None

    needs = (each.extrapolate(rehearsed, call) for each in shrinkings(function, call, allowed))
    return next((need for need in needs if need is not None), None)
