"""The fields of a tensor in a spec."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from autolayout.engine.spec.argument_spec import Fields


def bucket(size: int) -> int:
    """The smallest power of two that is at least `size`. Zero is its own bucket."""
    return size and 1 << (size - 1).bit_length()


def tensor_fields(name: str, tensor: torch.Tensor, needs_grad: bool) -> Fields:
    """Describe a strided tensor so that all sizes of one bucket look alike."""
    buckets, pattern = layout_in_spec(tensor.shape, tensor.stride())
    return _fields(name, tensor.dtype, tensor.device.type, buckets, pattern, needs_grad)


def layout_in_spec(shape: Sequence[int], strides: Sequence[int]) -> tuple[Any, Any]:
    """All that a spec says of a shape and its strides."""
    return tuple([bucket(size) for size in shape]), _stride_pattern(shape, strides)


# For the shapes of real tensors, which are no symbols.
known_layout_in_spec = functools.lru_cache(maxsize=4096)(layout_in_spec)


def _stride_pattern(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int, str], ...]:
    """The dimensions of size over 1, innermost first, each marked by how it follows the last."""
    pattern = []
    dense = 1
    for stride, size, dim in sorted(zip(strides, shape, range(len(shape)), strict=True)):
        if size < 2:
            continue
        if stride == 0:
            pattern.append((dim, ":expanded"))
            continue
        pattern.append((dim, "" if stride == dense else ":gap" if stride > dense else ":overlap"))
        dense = stride * size
    return tuple(pattern)


def strides_like(field: str, shape: Sequence[int]) -> tuple[int, ...]:
    """Strides for `shape` that a spec would describe by this field, such as `"1:gap 0"`."""
    strides, dense = [1] * len(shape), 1
    for entry in reversed(field.strip("-").split()):
        dim, _, mark = entry.partition(":")
        stride = {"": dense, "gap": dense + 1, "overlap": dense - 1, "expanded": 0}[mark]
        strides[int(dim)], dense = stride, stride * shape[int(dim)] or dense
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def _fields(
    name: str,
    dtype: torch.dtype,
    device: str,
    buckets: tuple[int, ...],
    pattern: tuple[tuple[int, str], ...],
    needs_grad: bool,
) -> Fields:
    expanded = sorted(entry for entry in pattern if entry[1] == ":expanded")
    ordered = [entry for entry in reversed(pattern) if entry[1] != ":expanded"]
    return (
        (f"{name}.dtype", str(dtype).removeprefix("torch.")),
        (f"{name}.device", device),
        (f"{name}.sizes", "x".join(map(str, buckets)) or "scalar"),
        (f"{name}.strides", " ".join(f"{dim}{mark}" for dim, mark in expanded + ordered) or "-"),
        (f"{name}.grad", "yes" if needs_grad else "no"),
    )
