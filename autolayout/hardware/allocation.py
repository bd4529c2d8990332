"""Big allocations and strided copies, faster than torch's own on the CPU."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

HUGE_PAGES_FROM = 4 << 20
_MIN_SLAB_ELEMENTS = 1 << 16  # Below this, torch would copy a slab on one thread.


def _find_madvise() -> Callable[[int, int, int], int] | None:
    if sys.platform != "linux":
        return None
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return madvise


_madvise = _find_madvise()


def advise(address: int, nbytes: int, advice: str) -> None:
    """Give Linux the `MADV_*` advice for the pages of a range. Elsewhere, do nothing."""
    if _madvise is not None and hasattr(mmap, advice):
        start = address - address % mmap.PAGESIZE
        _madvise(start, address + nbytes - start, getattr(mmap, advice))


def trim_heap() -> None:
    """Have glibc give the free parts of its heap back to the system. Elsewhere, do nothing."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def empty_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Like `torch.empty_strided`. Huge pages make the first write several times faster."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if tensor.nbytes >= HUGE_PAGES_FROM and tensor.is_cpu and type(tensor) is Tensor:
        advise(tensor.data_ptr(), tensor.untyped_storage().nbytes(), "MADV_HUGEPAGE")
    return tensor


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)` for equal shapes, slab by slab where that transposes."""
    if target.numel() < 2 * _MIN_SLAB_ELEMENTS or not target.is_cpu:
        return target.copy_(source)
    dims = [dim for dim, size in enumerate(target.shape) if size > 1]
    written = min(dims, key=target.stride)
    read = min(dims, key=lambda dim: source.stride(dim) or sys.maxsize)
    # Torch copies in the target's order. Whatever it passes between two neighbours of the source
    # must stay in the cache, so the outermost of those dimensions is cut.
    between = [dim for dim in dims if target.stride(dim) < target.stride(read)]
    if len(between) < 2 or source.stride(written) * source.element_size() < 64:
        return target.copy_(source)
    cut = max(between, key=target.stride)
    slab = -(-_MIN_SLAB_ELEMENTS * target.size(cut) // target.numel())
    for to, part in zip(target.split(slab, cut), source.split(slab, cut), strict=True):
        to.copy_(part)
    return target


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, strides: Sequence[int]) -> Tensor:
        return copy_into(empty_strided(tensor.shape, strides, tensor.dtype, tensor.device), tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def copy_strided(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """A differentiable copy of `tensor` with the given strides, which must not overlap."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Copy.apply(tensor, strides)
    return _Copy.forward(None, tensor, strides)
