"""Stride orders, and the copies that change them."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from autolayout.hardware import allocation
from autolayout.profiling import logger, named_range
from autolayout.torch_private import negative_view
from autolayout.tuning.noise import span

Order = tuple[int, ...]  # Dimensions, outermost first.

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def order_of(tensor: Tensor) -> Order:
    """The order whose dense strides are the tensor's, if it is dense."""
    return allocation.order_of(tensor.shape, tensor.stride())


dense_strides = functools.lru_cache(maxsize=4096)(allocation.dense_strides)


def is_dense_in(tensor: Tensor, order: Order) -> bool:
    """Whether a copy into `order` would move nothing. Dimensions of size 1 have no say."""
    shape = tensor.shape
    pairs = zip(shape, tensor.stride(), dense_strides(shape, order), strict=True)
    return 0 in shape or all(size == 1 or has == wants for size, has, wants in pairs)


def follows(tensor: Tensor, order: Order) -> bool:
    """Whether the strides are in `order`, with or without gaps."""
    shape, strides = tensor.shape, tensor.stride()
    steps = [strides[dim] for dim in order if shape[dim] > 1]
    return 0 in shape or steps == sorted(steps, reverse=True)


def is_inflated(tensor: Tensor) -> bool:
    """Whether a dense copy would be larger than the memory that the tensor reads."""
    return tensor.numel() > span(tensor) or any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def is_pinned(tensor: Tensor) -> bool:
    """Asks without starting CUDA."""
    return tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned()


def copy_into(tensor: Tensor, order: Order, what: str) -> Tensor:
    """A dense copy in `order`, with the same lazy bits. It shows in the log and the profiler."""
    if tensor.is_conj():
        return copy_into(tensor.conj(), order, what).conj()
    if tensor.is_neg():
        return negative_view(copy_into(negative_view(tensor), order, what))
    logger.debug("copying %s: %d bytes", what, tensor.numel() * tensor.element_size())
    with named_range("copy"):
        return allocation.copy_strided(tensor, dense_strides(tensor.shape, order))


@contextlib.contextmanager
def counting_writes() -> Iterator[None]:
    """Make ordinary tensors, which count the writes to them, also in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


def memory_of(tensor: Tensor) -> Tensor:
    """The elements that a tensor reads, without repeats, unknown to autograd."""
    data = tensor.data
    return data.as_strided((span(data),), (1,)) if is_inflated(data) else data


def overwrite(tensor: Tensor, saved: Tensor) -> None:
    """Put back what `memory_of(tensor).clone()` saved."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        memory_of(tensor).copy_(saved)


def checksum(tensor: Tensor) -> int | None:
    """Shows writes that bypass torch, such as those of NumPy or of an extension's kernel."""
    integer = _INTEGERS.get(tensor.element_size())
    if integer is None or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        return None
    bits = memory_of(tensor).view(integer)
    if not bits.numel():
        return 0
    # The sum wraps around, and so may miss a change to every element that the maximum shows.
    return hash((int(bits.sum(dtype=integer)), int(bits.amax())))
