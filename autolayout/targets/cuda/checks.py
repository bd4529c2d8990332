"""Computes some results of a nest with torch's operators, to compare a kernel's with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.layers.fused.nest import Address, Nest

_MOST_POINTS, _FEWEST_POINTS = 4093, 7  # Primes, lest they all fall into one column.
_TURNS = 1 << 18  # Of all points at once. Longer sums take several rounds.
_TF32_TOLERANCE = 2**-9
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "fma": lambda x, y, z: x * y + z,
}
_BY_SIZES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("add", "sub"), torch.add),
    **dict.fromkeys(("neg", "abs"), torch.abs),
    "mul": torch.mul,
    "fma": _OPERATORS["fma"],
    "where": torch.where,
}


class Sample:
    """Results that are spread from the first to the last. It is made before the kernel runs."""

    def __init__(
        self, nest: Nest, memory: dict[int, Tensor], scalars: dict[int, Any], is_tf32: bool
    ) -> None:
        """`memory` has each slot as a flat tensor, and `scalars` the numbers on the host."""
        self._nest, self._memory, self._scalars = nest, memory, scalars
        self._tolerance = _TF32_TOLERANCE if is_tf32 else torch.finfo(nest.dtype).eps ** 0.5
        self._device = memory[nest.stores()[0].slot].device
        kept = len(nest.sizes) - nest.summed
        results, terms = math.prod(nest.sizes[:kept]), math.prod(nest.sizes[kept:])
        count = min(results, _MOST_POINTS, max(_TURNS // terms, _FEWEST_POINTS))
        points = self._counted(0, count) * (results - 1) // max(count - 1, 1)
        self._turns = _turns_of(points[:, None], nest.sizes[:kept])
        step, reduce = _TURNS // count, getattr(torch, nest.reduction)
        values, sizes = list[Tensor](), list[Tensor]()
        for first in range(0, terms, step):
            inner = self._counted(first, min(first + step, terms))[None]
            found = self._results([*self._turns, *_turns_of(inner, nest.sizes[kept:])])
            for parts, each in zip((values, sizes), found, strict=True):
                chunk = torch.stack([x.expand(count, inner.numel()) for x in each])
                parts.append(reduce(chunk.double(), 2))
        self._values, self._sizes = (reduce(torch.stack(x), 0) for x in (values, sizes))

    def is_met(self) -> bool:
        """Whether the memory now has them, to half the digits of the size of their terms."""
        verdicts = []
        for address, exact, size in zip(
            self._nest.stores(), self._values, self._sizes, strict=True
        ):
            got, want = self._loaded(address, self._turns).flatten().double(), exact
            bound = self._tolerance * (size + size.nan_to_num(0, 0).mean())
            if address.dtype.is_floating_point:
                limits, want = torch.finfo(address.dtype), exact.to(address.dtype).double()
                bound = bound + 2 * limits.eps * want.abs() + limits.tiny
            is_close = torch.where(want.isfinite(), (got - want).abs() <= bound, ~got.isfinite())
            may_overflow = ~(size <= torch.finfo(self._nest.dtype).max)
            verdicts.append((is_close | may_overflow).all())
        return bool(torch.stack(verdicts).all())

    def _counted(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end, device=self._device)

    def _loaded(self, address: Address, turns: Sequence[Tensor]) -> Tensor:
        start, steps, jumps = address.at
        offsets = self._counted(start, start + 1)
        for turn, step in zip(turns, steps, strict=False):
            offsets = offsets + turn * step if step else offsets
        for loop, cut, amount in jumps:
            offsets = offsets + (turns[loop] >= cut) * amount
        return self._memory[address.slot][offsets]

    def _results(self, turns: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """With the size of each, to which its rounding errors are proportional."""
        values, sizes = list[Tensor](), list[Tensor]()
        for name, operands, source in self._nest.terms:
            given = [values[x] for x in operands]
            if name == "load" and source.slot not in self._scalars:
                value = self._loaded(source, turns).to(self._nest.dtype)
            elif name in ("load", "number"):
                number = self._scalars[source.slot] if name == "load" else source
                value = torch.full((1,), number, dtype=self._nest.dtype, device=self._device)
            else:
                value = (_OPERATORS.get(name) or getattr(torch, name))(*given)
            values.append(value)
            sizes.append(_size_of(name, value, given, [sizes[x] for x in operands]))
        places = [term for term, _ in self._nest.results]
        return [values[x] for x in places], [sizes[x] for x in places]


def _size_of(name: str, value: Tensor, operands: list[Tensor], sizes: list[Tensor]) -> Tensor:
    """What the magnitude of a term would be if nothing had cancelled.

    That of `5 - 4` is 9, and that of `sqrt(5 - 4)` is 9 times its own, since its operand's is.
    """
    if value.dtype == torch.bool:
        return value
    if name in _BY_SIZES:
        return _BY_SIZES[name](*sizes)
    size = value.abs()
    for operand, own in zip(operands, sizes, strict=True):
        size = size * torch.where(own > 0, own / operand.abs(), 1.0)
    return size


def _turns_of(counter: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """The turn of each loop, if `counter` runs through them all."""
    return [counter // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes)]
