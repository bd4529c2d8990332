"""Binds further sizes of a spec by filling numbers into the program of an earlier one.

Describing a call and lowering its recipe take a third of a millisecond, nearly all of it on
decisions that fall the same way throughout a bucket. A template is that work traced: its guards
check the decisions, and the rest is arithmetic. If no template fits, the call takes the long way.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from autolayout.contraction.arguments import Options
from autolayout.contraction.describe import make_binder
from autolayout.contraction.lowerings import Lowered, has_kernels
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.runtime.binding import Binder
from autolayout.contraction.runtime.bound import Bound
from autolayout.contraction.runtime.whole import Whole
from autolayout.engine.dispatcher import Resolution
from autolayout.engine.plan import Source
from autolayout.engine.spec.tensors import layout_in_spec
from autolayout.hardware.memory import SURELY_FREE_BYTES
from autolayout.program.symbolic import trace
from autolayout.support.tables import BindingTable, BoundedTable

# A tuple of what concerns the whole call, then one for each tensor that starts with shape, strides.
Key = tuple[Any, ...]

_MAX_TEMPLATES = 16
# Tracing costs several slow binds. It is done at this one of a spec, and whenever that doubles.
_FIRST_TRACE = 3
_FIRST_TRACE_WITH_PATH = 8  # With more than two operands, the tape has torch's path search too.


class Templates:
    """Those for signatures that differ only in sizes and strides, the last one used first."""

    def __init__(self) -> None:
        self._fills: list[tuple[Callable[..., Any], Recipe]] = []
        self._slow_binds: BoundedTable[tuple[int, Sequence[int], set[int]]] = BoundedTable(64)

    def fill(self, numbers: Sequence[int]) -> Bound | None:
        """The bound recipe for these shapes and strides, if a template fits them."""
        for entry in (fills := self._fills):
            fill, recipe = entry
            if filled := fill(*numbers):
                if entry is not fills[0]:
                    self._fills = [entry, *(other for other in fills if other is not entry)]
                binder, lowered = filled
                runner = Whole(binder.problem, lowered, bool(recipe.steps))
                if all(map(runner.target.loaded().__contains__, runner.kernels())):
                    return Bound(binder, recipe, runner)
        return None

    def learn(self, numbers: Sequence[int], found: Resolution[Bound], options: Options) -> None:
        """Note a call that took the long way, and trace it if its spec keeps meeting new sizes."""
        binder, recipe = found.bound.binder, found.bound.recipe
        has_plan = found.source is not Source.UNTUNED and found.uses is found.count is None
        # A plan in chunks has none at the smaller sizes of its bucket, but needs them at others.
        is_whole = not (found.decision.choice.recipe.get("split") or recipe.split)
        is_traceable = binder.problem.target.is_host or not has_kernels(recipe)
        is_usual = binder.problem.is_local() and not (binder.limited or binder.has_out)
        if not (has_plan and is_whole and is_traceable and is_usual):
            return
        count, last, varying = self._slow_binds.get(found.spec, (0, numbers, set()))
        varying |= {i for i, number in enumerate(numbers) if number != last[i]}
        self._slow_binds.remember(found.spec, (count + 1, numbers, varying))
        first = _FIRST_TRACE if len(binder.problem.operands) < 3 else _FIRST_TRACE_WITH_PATH
        doublings, rest = divmod(count + 1, first)
        if rest == 0 and doublings.bit_count() == 1:
            lower = functools.partial(_lower_again, binder, recipe, options)
            if fill := trace(lower, numbers, varying):
                self._fills = [(fill, recipe), *self._fills[: _MAX_TEMPLATES - 1]]


_families: BindingTable[Templates] = BindingTable(1024)


def templates_for(key: Key) -> tuple[Templates, list[int]]:
    """The templates of a signature's family, and the numbers that set it apart."""
    family: list[Any] = [key[0]]
    numbers: list[int] = []
    for shape, strides, *rest in key[1:]:
        family += len(shape), *rest
        numbers += *shape, *strides
    found = _families.get(tuple(family)) or _families.remember(tuple(family), Templates())
    return found, numbers


def _lower_again(
    like: Binder, recipe: Recipe, options: Options, numbers: list[int]
) -> tuple[Binder, Lowered] | None:
    """What `prepare` makes of these numbers. They are symbols, so each decision leaves a guard."""
    operands, taken = [], iter(numbers)
    for operand in like.problem.operands:
        shape, strides = (tuple(itertools.islice(taken, len(operand.shape))) for _ in range(2))
        operands.append(replace(operand, shape=shape, strides=strides))
        if layout_in_spec(shape, strides) != layout_in_spec(operand.shape, operand.strides):
            return None
    options = options._replace(device=like.problem.device)
    binder = replace(
        make_binder(like.problem.equation, tuple(operands), options), bucket=like.bucket
    )
    lowered = binder.lowered(recipe)
    # It must fit the default limit without a look at the free memory.
    needed = lowered.program.peak_bytes + binder.problem.result.nbytes()
    return (binder, lowered) if needed <= SURELY_FREE_BYTES else None
