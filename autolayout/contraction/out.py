"""The plain call with `out` and `layout`, and the rules for `out`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction.planning.equation import EquationError, brief, parse
from autolayout.contraction.planning.optimizers import Optimize, settled
from autolayout.contraction.planning.torch_rules import along, torch_einsum, torch_path
from autolayout.contraction.runtime.aliasing import may_overlap
from autolayout.contraction.runtime.staged import in_scratch_file
from autolayout.contraction.runtime.stored import Stored, slabs
from autolayout.hardware.devices import backend_for
from autolayout.hardware.memmaps import is_mapped, release_pages
from autolayout.settings import current
from autolayout.support.interrupts import own
from autolayout.units import DEFAULT_LIMIT, MemoryLimit

_SLAB_BYTES = 1 << 18


def plain_call(
    equation: Any,
    operands: Sequence[Any],
    layout: str,
    out: Tensor | None,
    optimize: Optimize = None,
) -> Tensor:
    """`torch.einsum`, in a form that Dynamo and every other tracer can follow."""
    if isinstance(equation, str) and not equation.isascii() and operands:
        result = _beyond_torch(equation, operands, optimize)
    else:
        result = torch_einsum(equation, *operands)
    if out is None:
        return result.contiguous() if layout == "contiguous" else result
    check_out(out, result.shape, result.dtype, result.requires_grad)
    if out.is_meta and not result.is_meta:
        raise RuntimeError("einsum: out is a meta tensor, which cannot hold the result")
    if out.shape != result.shape:
        out.resize_(result.shape)
    # A result that is a view may share memory with `out`.
    return out.copy_(result.clone() if len(operands) == 1 else result)


def _beyond_torch(text: str, operands: Sequence[Any], optimize: Optimize) -> Tensor:
    for index, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            raise TypeError(f"einsum: operand {index} is a {type(operand).__name__}, not a tensor")
    shapes = [tuple(operand.shape) for operand in operands]
    try:
        equation = parse(text, tuple(map(len, shapes)))
        sizes = equation.sizes(shapes)
    except EquationError as error:
        raise RuntimeError(f"einsum {brief(text)!r}: {error}") from None
    path = settled(optimize, equation, sizes)
    if not isinstance(path, tuple):
        path = torch_path(equation, sizes)
    return along(equation, shapes, path).bound()(*operands)


def check_out(
    out: Tensor | Stored, shape: Sequence[int], dtype: torch.dtype, needs_grad: bool
) -> None:
    """An `out` without elements is resized, as in torch. Any other must fit exactly."""
    if needs_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError("einsum: out= does not support gradients, but an argument needs them")
    if out.dtype != dtype:
        raise RuntimeError(f"einsum: the result is {dtype}, but out is {out.dtype}")
    if tuple(out.shape) != tuple(shape) and (isinstance(out, Stored) or out.numel()):
        raise RuntimeError(
            f"einsum: the result has shape {tuple(shape)}, but out has shape {tuple(out.shape)}"
        )


def can_write_directly(out: Any, operands: Sequence[Any]) -> bool:
    """Whether writing to `out` as we go is safe. If not, `copy_` fills it, or says why it can't."""
    if isinstance(out, Stored):
        return not may_overlap(out, operands)
    if not out.numel() or out.is_meta != bool(operands and all(x.is_meta for x in operands)):
        return False
    reach = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    if (
        out.is_conj()
        or out.is_neg()
        or (out.is_inference() and not torch.is_inference_mode_enabled())
    ):
        return False
    return not may_overlap(out, operands)


def scratch_for(out: Tensor | Stored, limit: MemoryLimit | None) -> Tensor | None:
    """A file to hold the result first, if `out` is in a file and too large for the limit."""
    if not (isinstance(out, Stored) or is_mapped(out)):
        return None
    limit = limit or current().memory_limit or DEFAULT_LIMIT
    allowed = backend_for(out.device).allowed_bytes(limit)
    try:
        return in_scratch_file(out) if allowed is not None and out.nbytes > allowed / 2 else None
    except own(OSError):  # Memory may still have room for it.
        return None


def copied_in_slabs(out: Any, result: Tensor) -> Any:
    """Fill an `out` that is in a file, and return it as the caller gave it."""
    for target, source in slabs([out, result], max(_SLAB_BYTES, out.nbytes >> 10)):
        if isinstance(target, Stored):
            target.write(source)
        else:
            release_pages(target.copy_(source))
        release_pages(source)
    return out.array if isinstance(out, Stored) else out
