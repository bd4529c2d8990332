"""Tells when another order of steps than torch's may have changed more than a result's rounding.

With a = b = 1e30 and c = 1e-30 in float32, a(bc) is 1e30 and (ab)c is infinite. With an infinite
a, a(b + c) may be infinite where ab + ac is NaN. Both leave a result that is not finite, which one
pass over it shows. An intermediate that underflows leaves a result that is tiny.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction.planning.paths import Path, path_seconds, walk
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.runtime import memmaps
from autolayout.contraction.runtime.memmaps import is_mapped, release_pages
from autolayout.contraction.runtime.stored import Stored, slabs
from autolayout.strides import memory_order, span

_SLAB_BYTES = 1 << 18
_AFFORDABLE_SECONDS = 2.0
_AFFORDABLE_FACTOR = 50
_MANY_OPERANDS = 8  # The results of larger networks are tiny as a rule.
_LEAST_SQUARES = {
    dtype: torch.finfo(dtype).tiny ** 0.5
    for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
}


def can_be_checked(problem: Problem) -> bool:
    """Looking at a result on an accelerator would stall its queue."""
    dtype = problem.result.dtype
    return (dtype.is_floating_point or dtype.is_complex) and problem.result.device.type == "cpu"


def has_other_intermediates(problem: Problem, recipe: Recipe, torch_path: Path) -> bool:
    """Whether a recipe may multiply other sums, or add other products, than torch does."""
    if len(problem.operands) == 1 or not (recipe.path or recipe.split):
        return False
    path = recipe.path or torch_path
    if list(map(sorted, path)) != list(map(sorted, torch_path)):
        return True
    # A sum that is cut, or along which an operand is expanded, moves to another step.
    expanded = [
        x for o in problem.operands for x, step in zip(o.labels, o.strides, strict=True) if not step
    ]
    moved = {x for x in (*recipe.split, *expanded) if problem.sizes[x] > 1}
    if len(path) > 1 and not moved.issubset(problem.result.labels):
        return True
    # A label that only one input of a step has may be summed before or after the product.
    steps = walk(problem.live_strides(), problem.result.labels, path)
    return any((step.inputs[0] ^ step.inputs[1]) - step.output for step in steps)


def affordable_seconds(problem: Problem, path: Path) -> float:
    """How long a second attempt may take. Torch's path may need hours where ours needs a second."""
    return max(_AFFORDABLE_SECONDS, _AFFORDABLE_FACTOR * path_seconds(problem, path))


def is_suspect(result: Any, operands: Sequence[Any]) -> bool:
    """Whether the result is not finite, or small enough for an underflow to have mattered."""
    if _is_plainly_ordinary(result):
        return False
    largest = _largest(result)
    if not largest < math.inf:
        return True
    tiny = torch.finfo(result.dtype).tiny
    if largest > tiny**0.25 or not 2 < len(operands) <= _MANY_OPERANDS:
        return False
    # An intermediate stands for two operands or more, and the others multiply its error.
    smallest, _, *others = sorted(map(_largest, operands))
    return smallest > 0 and largest < tiny * math.prod([max(x, 1.0) for x in others])


def _is_plainly_ordinary(x: Tensor | Stored) -> bool:
    """Told by the sum of its squares, which takes a third of the time of finding its extremes."""
    least = _LEAST_SQUARES.get(x.dtype)
    if least is None or not isinstance(x, Tensor) or (memmaps.in_use and is_mapped(x)):
        return False
    if not x.is_contiguous() and span(x) != x.numel():
        return False
    flat = (x.detach() if x.requires_grad else x).as_strided((count := x.numel(),), (1,))
    return least * count < flat.vdot(flat).item().real < math.inf


def _largest(x: Tensor | Stored) -> float:
    """The largest magnitude of any real or imaginary part. It is infinite if one is NaN."""
    if isinstance(x, Tensor) and not is_mapped(x):
        return _largest_in_memory(x)
    largest = 0.0
    for (slab,) in slabs([x], _SLAB_BYTES):
        block = slab.read() if isinstance(slab, Stored) else slab
        largest = max(largest, _largest_in_memory(block))
        release_pages(block)
    return largest


def _largest_in_memory(x: Tensor) -> float:
    if x.requires_grad:
        x = x.detach()
    if x.is_complex():
        x = torch.view_as_real(x.conj() if x.is_conj() else x)
    if not x.is_contiguous():
        x = x.permute(memory_order(x))
    # `aminmax` makes one pass, but copies a tensor that has gaps.
    low, high = map(float, torch.aminmax(x) if x.is_contiguous() else (x.amin(), x.amax()))
    return max(-low, high) if low <= high else math.inf
