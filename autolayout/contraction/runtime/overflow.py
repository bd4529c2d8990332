"""Tells when another order of steps than torch's may have changed more than a result's rounding.

With a = b = 1e30 and c = 1e-30 in float32, a(bc) is 1e30 and (ab)c is infinite. With an infinite
a, a(b + c) may be infinite where ab + ac is NaN. Both leave a result that is not finite, which one
pass over it shows. An intermediate that underflows leaves elements that are tiny or zero. Neither
happens with operands of moderate size, so where those are smaller, they are looked at instead.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction.planning.paths import Path, path_seconds, walk
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.runtime.stored import Stored, slabs
from autolayout.hardware import memmaps
from autolayout.hardware.memmaps import is_mapped, release_pages
from autolayout.support.strides import memory_order

_SLAB_BYTES = 1 << 18
_MAGNITUDES_BYTES = 1 << 20  # So many are made at a time, and stay in the cache.
_AFFORDABLE_SECONDS = 2.0
_AFFORDABLE_FACTOR = 50
_MANY_OPERANDS = 8  # The results of larger networks are tiny as a rule.
_SMALL_RESULT_BYTES = 1 << 16  # One look at it is quicker than one at each operand.
# Within these sizes, numbers are ordinary: 3e-10 to 3e9 in float32.
_ORDINARY = {
    dtype: torch.finfo(dtype).tiny ** 0.25
    for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
}


def has_other_intermediates(problem: Problem, recipe: Recipe, torch_path: Path) -> bool:
    """Whether a recipe may multiply other sums, or add other products, than torch does."""
    if len(problem.operands) == 1 or not (recipe.path or recipe.split):
        return False
    path = recipe.path or torch_path
    if recipe.joined or list(map(sorted, path)) != list(map(sorted, torch_path)):
        return True
    # A sum that is cut, or along which an operand is expanded, moves to another step.
    expanded = [
        x for o in problem.operands for x, step in zip(o.labels, o.strides, strict=True) if not step
    ]
    moved = {x for x in (*recipe.split, *expanded) if problem.sizes[x] > 1}
    if len(path) > 1 and not problem.keeps(moved):
        return True
    # A label that only one input of a step has may be summed before or after the product.
    steps = walk(problem.live_strides(), problem.result.labels, path)
    return any((step.inputs[0] ^ step.inputs[1]) - step.output for step in steps)


def affordable_seconds(problem: Problem, path: Path) -> float:
    """How long a second attempt may take. Torch's path may need hours where ours needs a second."""
    return max(_AFFORDABLE_SECONDS, _AFFORDABLE_FACTOR * path_seconds(problem, path))


def is_suspect(result: Any, operands: Sequence[Any], frugal: bool = False) -> bool:
    """Whether the result is not finite, or has elements that an underflow may have changed.

    With `frugal`, as under a memory limit, it takes longer and allocates nothing for tensors.
    """
    may_underflow = 2 < len(operands) <= _MANY_OPERANDS
    nbytes = result.nbytes
    most = 3 * nbytes if may_underflow else nbytes  # Finding tiny elements takes two more passes.
    looks_at_operands = nbytes > _SMALL_RESULT_BYTES and sum([x.nbytes for x in operands]) <= most
    if looks_at_operands and _are_moderate(operands, result.dtype):
        return False
    if _norm(result) < math.inf:
        if not may_underflow or _smallest(result, frugal) > _ORDINARY[result.dtype]:
            return False
        if not looks_at_operands and _are_moderate(operands, result.dtype):
            return False
    largest = _largest(result)
    if not largest < math.inf:
        return True
    return may_underflow and _is_too_small(result, largest, operands, frugal)


def _are_moderate(operands: Sequence[Any], dtype: torch.dtype) -> bool:
    """Whether no step can overflow, or magnify an underflow. Products of norms bound all steps."""
    norms = [_norm(x) if x.dtype == dtype else math.nan for x in operands]
    if not sum(norms) < math.inf:
        return False
    small = _ORDINARY[dtype]
    typical = [n / math.sqrt(x.numel() or 1) for n, x in zip(norms, operands, strict=True)]
    return (
        math.prod([max(x, 1.0) for x in norms]) < small**-3
        and _magnification(norms) < 1 / small
        and math.prod([min(x, 1.0) for x in typical]) > small**2
    )


def _is_too_small(result: Any, largest: float, operands: Sequence[Any], frugal: bool) -> bool:
    """Files are read again, and 16 bits are doubted, only if all of the result is tiny."""
    tiny = torch.finfo(result.dtype).tiny
    small = tiny**0.25
    by_element = result.dtype in _ORDINARY and all(map(_is_in_memory, [result, *operands]))
    if largest > small and not by_element:
        return False
    sizes = [_largest(x) for x in operands]
    factor = _magnification(sizes)
    size = _smallest(result, frugal) if by_element and factor > 1 / small else largest
    return min(sizes) > 0 and size < tiny * factor


def _magnification(sizes: Sequence[float]) -> float:
    """An intermediate stands for two operands or more, and the others multiply its error."""
    return math.prod([max(x, 1.0) for x in sorted(sizes)[2:]])


def _is_in_memory(x: Tensor | Stored) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and not (memmaps.in_use and is_mapped(x))


def _flat(x: Tensor) -> Tensor | None:
    """The elements of a tensor that has no gaps or overlaps, as they lie in memory."""
    if x.is_contiguous() or x.permute(memory_order(x)).is_contiguous():
        return (x.detach() if x.requires_grad else x).as_strided((x.numel(),), (1,))
    return None


def _norm(x: Any) -> float:
    """The root of its squares, which BLAS sums far sooner than extremes are found. Else NaN."""
    if x.dtype not in _ORDINARY or not _is_in_memory(x):
        return math.nan
    if (flat := _flat(x)) is None:  # Gaps make it slow.
        return torch.linalg.vector_norm(x.detach()).item() if x.nbytes <= _SLAB_BYTES else math.nan
    return math.sqrt(flat.vdot(flat).item().real)


def _smallest(x: Tensor, frugal: bool) -> float:
    """The smallest magnitude of any real or imaginary part."""
    x = _as_real(x)
    if frugal:
        return torch.linalg.vector_norm(x, -math.inf).item()
    if x.nbytes <= (most := _MAGNITUDES_BYTES):
        return x.abs().min().item()
    flat, count = _flat(x), most // x.itemsize
    parts = [slab for (slab,) in slabs([x], most)] if flat is None else flat.split(count)
    return min([part.abs().amin().item() for part in parts])


def _as_real(x: Tensor) -> Tensor:
    if x.requires_grad:
        x = x.detach()
    return torch.view_as_real(x.conj() if x.is_conj() else x) if x.is_complex() else x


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
    x = _as_real(x)
    if not x.is_contiguous():
        x = x.permute(memory_order(x))
    # `aminmax` makes one pass, but copies a tensor that has gaps.
    low, high = map(float, torch.aminmax(x) if x.is_contiguous() else (x.amin(), x.amax()))
    return max(-low, high) if low <= high else math.inf
