"""The operators that are written out in fusible ones before Inductor sees them.

A decomposition has torch's own formula, and returns `NotImplemented` to leave a call whole.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.functions.strategies.fusible import HALVES, WIDE, has_swept_dtypes, names
from autolayout.hardware.devices import CPU, registers
from autolayout.torch_api.inductor import Decompositions, inductors_decompositions

# For these, Inductor's own decompositions pass the sweep.
_INDUCTORS = names(
    "t transpose.int detach _unsafe_view _to_copy stack flip tril triu",
    "zeros ones zeros_like ones_like full_like empty_like new_zeros new_ones new_full fill.Scalar",
    "masked_fill.Scalar rsub.Scalar all all.dim slice_backward select_backward",
)
# And for these they do on floating-point numbers.
_INDUCTORS_OF_FLOATS = names(
    "_softmax _log_softmax silu leaky_relu",
    "threshold_backward sigmoid_backward tanh_backward leaky_relu_backward",
)
_MAX_TERMS = 64  # That are added one after the other.
_MAX_LANE_TERMS = 256  # The same for neighbours in memory, which the lanes of a wide vector share.

_OURS: dict[str, Callable[..., Any]] = {}


def _decomposes(operators: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OURS.update(dict.fromkeys(names(operators), function))
        return function

    return register


@functools.cache
def table() -> Decompositions:
    theirs = {str(operator): each for operator, each in inductors_decompositions().items()}
    chosen = {name: theirs[name] for name in (_INDUCTORS | _INDUCTORS_OF_FLOATS) & theirs.keys()}
    return {
        functools.reduce(getattr, name.split("."), torch.ops): _where_swept(name, function)
        for name, function in (chosen | _OURS).items()
    }


def _where_swept(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_swept = name not in _INDUCTORS_OF_FLOATS or args[0].is_floating_point()
        if not (is_swept and has_swept_dtypes(args, kwargs)):
            return NotImplemented
        return function(*args, **kwargs)

    return decompose


def _axes(x: Tensor, dims: Sequence[int] | None) -> list[int]:
    return sorted(dim % x.dim() for dim in dims) if dims else list(range(x.dim()))


@_decomposes("sum sum.dim_IntList")
def _sum(x: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Torch adds in a cascade. Inductor adds in a row, which drifts on terms of one sign."""
    if not x.dim() or dtype not in (None, x.dtype if x.is_floating_point() else torch.int64):
        return NotImplemented
    axes = _axes(x, dims)
    if x.is_floating_point():
        total = _cascade(x.float() if x.dtype in HALVES else x, axes)
        total = (total + 0.0).to(x.dtype)  # Torch starts from 0.0, so no sum is -0.0.
    else:
        total = torch.ops.prims.sum(x.long(), axes)
    for axis in axes if keepdim else ():
        total = total.unsqueeze(axis)
    return total


def _cascade(x: Tensor, axes: list[int]) -> Tensor:
    """A sum in stages of few terms each: 5,000 terms become 100 sums of 50, 2 of 50, and 1 of 2."""
    has_lanes = x.stride(axes[-1]) == 1 and registers()[1] >= 32
    axes, limit = list(axes), _MAX_LANE_TERMS if has_lanes else _MAX_TERMS
    while axes:
        stage, terms = list[int](), 1.0
        while axes and (terms := terms * _bound(x.shape[axes[-1]], limit)) <= limit:
            stage.insert(0, axes.pop())
        x = torch.ops.prims.sum(x, stage) if stage else _sums_of_blocks(x, axes[-1], limit)
        limit = _MAX_TERMS
    return x


def _bound(size: int, limit: int) -> float:
    """A power of two, so that the sizes of a bucket get the same stages and share a compilation."""
    powers = (1 << power for power in range(limit.bit_length()))
    return next((power for power in powers if size <= power), math.inf)


def _sums_of_blocks(x: Tensor, axis: int, limit: int) -> Tensor:
    """Shorten an axis to the sums of its blocks, of which the last may have fewer terms."""
    size = x.shape[axis]
    if type(size) is not int:  # A rest could be empty, and would then need another compilation.
        count = (size + limit - 1) // limit
        x = torch.constant_pad_nd(x, (0, 0) * (x.dim() - 1 - axis) + (0, count * limit - size))
        return torch.ops.prims.sum(x.unflatten(axis, (count, limit)), [axis + 1])
    block = min(range(limit, limit // 2, -1), key=lambda n: (size % n > 0, n % 16 > 0))
    whole, rest = x.split([size - size % block, size % block], axis)
    sums = torch.ops.prims.sum(whole.unflatten(axis, (-1, block)), [axis + 1])
    if not size % block:
        return sums
    return torch.cat([sums, torch.ops.prims.sum(rest, [axis]).unsqueeze(axis)], axis)


@_decomposes("mv dot")
def _product(x: Tensor, vector: Tensor) -> Any:
    """As a sum, it fuses with what makes the matrix."""
    return (x * vector).sum(-1) if x.dtype == vector.dtype and x.dtype in WIDE else NotImplemented


@_decomposes("mean mean.dim")
def _mean(x: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not (x.dim() and x.is_floating_point()) or dtype not in (None, x.dtype):
        return NotImplemented
    axes, terms = _axes(x, dims), x.float() if x.dtype in HALVES else x
    return (terms.sum(axes, keepdim) / math.prod(x.shape[axis] for axis in axes)).to(x.dtype)


@_decomposes("_softmax_backward_data")
def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Any:
    if not gradient.dtype == y.dtype == dtype or dtype not in WIDE:
        return NotImplemented
    return (y * (gradient - (gradient * y).sum(dim, keepdim=True))).contiguous()


_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    1: torch.clone,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
    -2: lambda x: (x * x).reciprocal(),
}


@_decomposes("pow.Tensor_Scalar")
def _power(x: Tensor, exponent: Any) -> Any:
    """Inductor would multiply out any whole exponent, which adds up the rounding errors."""
    if type(exponent) not in (int, float) or not x.is_floating_point():
        return NotImplemented
    if x.dtype in HALVES:
        return x * x if exponent == 2 else NotImplemented
    if exponent in _POWERS:
        return _POWERS[exponent](x)
    # Torch's kernel rounds the exponent to float32 for some elements only.
    is_exact = abs(exponent) < 1 << 12 and float(exponent * (1 << 12)).is_integer()
    return x.pow(x.new_full((), exponent)) if is_exact else NotImplemented


@_decomposes("clamp clamp_min")
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    """A zero that is within the bounds keeps its sign, which `maximum` may change."""
    kinds = (int, float) if x.is_floating_point() else (int,)
    bounds = [bound for bound in (low, high) if bound is not None]
    if x.dtype == torch.bool or any(type(each) not in kinds or each != each for each in bounds):
        return NotImplemented
    x = x if low is None else x.masked_fill(x < low, low)
    return x if high is None else x.masked_fill(x > high, high)


@_decomposes("clamp_max")
def _clamp_max(x: Tensor, high: Any) -> Any:
    return _clamp(x, None, high)


@_decomposes("hardtanh")
def _hardtanh(x: Tensor, low: Any = -1, high: Any = 1) -> Any:
    return _clamp(x, low, high) if x.is_floating_point() else NotImplemented


@_decomposes("max")
def _max(x: Tensor) -> Any:
    return x.amax() if x.dim() else NotImplemented


@_decomposes("min")
def _min(x: Tensor) -> Any:
    return x.amin() if x.dim() else NotImplemented


@_decomposes("arange arange.start arange.start_step")
def _arange(*numbers: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """Only integers are counted exactly."""
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    is_whole = all(type(number) in (int, torch.SymInt) for number in numbers)
    if not is_whole or type(step) is not int or step < 1 or dtype not in (None, torch.int64):
        return NotImplemented
    where = device or CPU
    return torch.ops.prims.iota(
        (end - start + step - 1) // step,
        start=start,
        step=step,
        dtype=torch.int64,
        device=where,
        requires_grad=False,
    )
