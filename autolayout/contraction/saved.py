"""Which operands the backward pass must hold copies of.

Torch's einsum often saves a cast, a reshaped copy, a sum or a product in place of an operand. A
program may then overwrite that operand before the backward pass, as a loader does with its buffer.
Our backward pass reads the operands, so it gets a copy of each that torch would not have saved.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction.planning.paths import PathStep, walk
from autolayout.contraction.planning.problem import Home, Problem
from autolayout.contraction.runtime.binding import Binder
from autolayout.hardware.allocation import empty_strided
from autolayout.program.windows import dense
from autolayout.support.strides import span
from autolayout.targets.kept_memory import new_result

_ALIGNED_GAPS_FROM = 256
_ALIGNED_GAP = 16


def to_copy(binder: Binder, needs: Sequence[bool]) -> list[int]:
    """The operands that some gradient needs, and that torch's own graph would not hold."""
    problem = binder.problem
    if not problem.equation.suits_torch:
        return []
    terms = [x.long_labels() for x in problem.operands]
    has_graph, held = list(needs), set()
    for step in walk(terms, problem.result.labels, binder.torch_path):
        for number, other in itertools.permutations(step.numbers, 2):
            if (
                number < len(terms)
                and has_graph[other]
                and _is_used_in_place(problem, step, number)
            ):
                held.add(number)
        has_graph.append(any(has_graph[number] for number in step.numbers))
    return [
        number
        for number, operand in enumerate(problem.operands)
        if number not in held and sum(needs) > needs[number]
        if problem.home(operand) is not Home.MAPPED
    ]


def _is_used_in_place(problem: Problem, step: PathStep, number: int) -> bool:
    """Whether torch multiplies a view of this operand, and not something made from it."""
    operand, side = problem.operands[number], step.numbers.index(number)
    own, other = step.inputs[side], step.inputs[1 - side]
    if own - other - step.output or (problem.dtype or operand.dtype) != operand.dtype:
        return False
    summed = sorted(own - step.output, key=problem.equation.typed_names.__getitem__)
    if not summed:
        return True
    # For `bmm`, each of three groups of labels becomes one dimension.
    output = problem.result.labels
    later = sorted(own.difference(output, summed), key=problem.equation.typed_names.__getitem__)
    kept = [label for label in output if label in own] + later
    groups = [x for x in kept if x in other], [x for x in kept if x not in other], summed
    return operand.merges(groups, problem.sizes)


def copy_of(operand: Tensor, recycle: bool = False) -> Tensor:
    """A differentiable copy that has the operand's spec, so that the same plans serve both."""
    return _Copy.apply(operand, recycle) if operand.requires_grad else _copied(operand, recycle)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operand: Tensor, recycle: bool) -> Tensor:
        ctx.set_materialize_grads(False)  # Only a gradient of a gradient comes this way.
        return _copied(operand, recycle).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def _copied(x: Tensor, recycle: bool) -> Tensor:
    if x.is_conj():
        return _copied(x.conj(), recycle).conj()
    if (reach := span(x)) <= x.numel():
        memory = new_result(dense((reach,), x.dtype), x.device, recycle)
        return memory.copy_(x.as_strided((reach,), (1,))).as_strided(x.shape, x.stride())
    strides = _with_narrow_gaps(x)
    compact = x[tuple([slice(None if step else 1) for step in strides])]
    copy = empty_strided(compact.shape, strides, x.dtype, x.device).copy_(compact)
    return copy.as_strided(x.shape, strides)


def _with_narrow_gaps(x: Tensor) -> list[int]:
    """Strides in the same order, with gaps in the same places.

    >>> _with_narrow_gaps(torch.empty(4, 1000)[:, :5])
    [6, 1]
    """
    strides, theirs, ours = [0] * x.dim(), 1, 1
    for stride, size, dim in sorted(zip(x.stride(), x.shape, range(x.dim()), strict=True)):
        if size > 1 and stride:
            gap = _ALIGNED_GAP if ours >= _ALIGNED_GAPS_FROM else 1
            strides[dim] = ours + gap * (stride > theirs)
            theirs, ours = stride * size, strides[dim] * size
    return strides
