"""Computes some results of a nest with torch's operators, to compare a kernel's with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.layers.fused.nest import Address, Nest

_MOST_POINTS, _FEWEST_POINTS = 4093, 7  # Primes, lest they all fall into one column.
_TURNS = 1 << 22  # Of all points together, unless their sums are too long for that.
_FEWEST_AT_ONCE, _MOST_AT_ONCE, _CHUNKS = 1 << 14, 1 << 20, 128
_TF32_TOLERANCE = 2**-9
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "fma": lambda x, y, z: x * y + z,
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
        at_once = min(max(count * terms // _CHUNKS, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
        step, reduce = max(at_once // count, 1), getattr(torch, nest.reduction)
        values, sizes = [], []
        for first in range(0, terms, step):
            inner = self._counted(first, min(first + step, terms))[None]
            found = self._results([*self._turns, *_turns_of(inner, nest.sizes[kept:])])
            chunk = torch.stack([x.expand(count, inner.numel()) for x in found]).double()
            values.append(reduce(chunk, 2))
            sizes.append(reduce(chunk.abs(), 2))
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
            may_overflow = size > torch.finfo(self._nest.dtype).max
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

    def _results(self, turns: Sequence[Tensor]) -> list[Tensor]:
        values: list[Tensor] = []
        for name, operands, source in self._nest.terms:
            if name == "load" and source.slot not in self._scalars:
                value = self._loaded(source, turns).to(self._nest.dtype)
            elif name in ("load", "number"):
                number = self._scalars[source.slot] if name == "load" else source
                value = torch.full((1,), number, dtype=self._nest.dtype, device=self._device)
            else:
                value = (_OPERATORS.get(name) or getattr(torch, name))(
                    *[values[x] for x in operands]
                )
            values.append(value)
        return [values[term] for term, _ in self._nest.results]


def _turns_of(counter: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """The turn of each loop, if `counter` runs through them all."""
    return [counter // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes)]
