"""`array`, `tensordot` and `transpose`, which opt_einsum and autoray look for beside `einsum`."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autolayout.contraction.api import einsum
from autolayout.contraction.arguments import as_tensor, most_converted_whole
from autolayout.contraction.planning.equation import symbol
from autolayout.contraction.runtime.stored import Converted
from autolayout.torch_api.modes import interception


def array(a: Any) -> Tensor:
    """A tensor with these values. It shares their memory if it can.

    >>> import autolayout, numpy as np
    >>> autolayout.array(np.complex128(2j))
    tensor(0.+2.j, dtype=torch.complex128)
    """
    return as_tensor(a if isinstance(a, Tensor) else np.asarray(a), may_be_written=True)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """`numpy.tensordot` for tensors and arrays, through `einsum`.

    The result is contiguous. Mixed dtypes are promoted as torch promotes them.

    Args:
        axes: How many of the last axes of `a` meet the first of `b`; or the axes of each.

    >>> import autolayout, torch
    >>> autolayout.tensordot(torch.ones(2, 3), torch.ones(4, 2), axes=([0], [1])).shape
    torch.Size([3, 4])
    """
    a, b = as_tensor(a), as_tensor(b)
    if a.dtype != b.dtype:
        dtype = torch.promote_types(a.dtype, b.dtype)
        a, b = _promoted(a, dtype), _promoted(b, dtype)
    return einsum(equation_of_tensordot(a.shape, b.shape, axes), a, b, layout="contiguous")


def equation_of_tensordot(a: tuple[int, ...], b: tuple[int, ...], axes: Any) -> str:
    """For operands of these shapes."""
    if _is_sequence(axes):
        if len(axes) != 2:
            raise ValueError(f"tensordot: axes must be a number or a pair, not {axes!r}")
        left, right = map(_axes, axes)
    elif (count := operator.index(axes)) < 0:
        raise ValueError(f"tensordot: axes must not be negative, and is {count}")
    else:
        left, right = tuple(range(-count, 0)), tuple(range(count))
    return _equation(a, b, left, right)


def transpose(a: Any, axes: Sequence[int] | int | None = None) -> Tensor:
    """`numpy.transpose` for tensors and arrays: a view with its axes permuted, or reversed.

    >>> import autolayout, torch
    >>> autolayout.transpose(torch.ones(2, 3, 4)).shape
    torch.Size([4, 3, 2])
    """
    a = as_tensor(a, may_be_written=True)
    return a.permute(tuple(reversed(range(a.dim()))) if axes is None else _axes(axes))


def _promoted(x: Tensor, dtype: torch.dtype) -> Tensor | Converted:
    """A large tensor is converted block by block, unless something must see it whole."""
    if x.dtype == dtype or torch.compiler.is_compiling() or interception():
        return x.to(dtype)
    is_plain = type(x) is Tensor and x.is_cpu and x.layout is torch.strided and not x.requires_grad
    if is_plain and x.numel() * dtype.itemsize > most_converted_whole(None):
        return Converted.of_tensor(x, dtype)
    return x.to(dtype)


def _is_sequence(given: Any) -> bool:
    return hasattr(given, "__iter__") and getattr(given, "ndim", 1) > 0


def _axes(given: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, given if _is_sequence(given) else [given]))


@functools.lru_cache(maxsize=4096)
def _equation(
    a: tuple[int, ...], b: tuple[int, ...], left: tuple[int, ...], right: tuple[int, ...]
) -> str:
    for name, shape, axes in (("a", a, left), ("b", b, right)):
        is_inside = all(-len(shape) <= axis < len(shape) for axis in axes)
        if not is_inside or len({axis % len(shape) for axis in axes}) < len(axes):
            raise ValueError(
                f"tensordot: {name} of shape {tuple(shape)} has no distinct axes {axes}"
            )
    sizes = [a[axis] for axis in left], [b[axis] for axis in right]
    if sizes[0] != sizes[1]:  # Einsum would broadcast a size of 1.
        raise ValueError(
            f"tensordot: the summed axes have sizes {sizes[0]} in a, but {sizes[1]} in b"
        )
    first = list(map(symbol, range(len(a))))
    met, second = {j % len(b): first[i] for i, j in zip(left, right, strict=True)}, []
    output = [label for label in first if label not in met.values()]
    for axis in range(len(b)):
        second.append(met.get(axis) or symbol(len(output) + len(met)))
        output += second[-1:] * (axis not in met)
    return f"{''.join(first)},{''.join(second)}->{''.join(output)}"
