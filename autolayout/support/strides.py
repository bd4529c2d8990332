"""Arithmetic on shapes and strides."""

from collections.abc import Sequence

from torch import Tensor

Order = tuple[int, ...]  # Dimensions, outermost first.


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tensor without gaps whose dimensions lie in `order`, outermost first."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """The dimensions from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1)))


def memory_order(tensor: Tensor) -> Order:
    return order_of(tensor.shape, tensor.stride())


def span(tensor: Tensor) -> int:
    """The number of storage elements from a tensor's first element to its last."""
    return span_of(tensor.shape, tensor.stride())


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


def is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    dense = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != dense:
            return False
        dense *= size
    return True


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


def even_blocks(size: int, largest: int, unit: int = 1) -> int:
    """The size of the fewest equal blocks of about `largest` at most, as a multiple of `unit`."""
    each = -(-size // -(-size // max(largest, 1)))
    return -(-each // unit) * unit
