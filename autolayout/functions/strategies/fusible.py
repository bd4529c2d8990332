"""The operators that Inductor may compile. Every other one stays torch's own kernel.

Inductor's code for many operators is right only for values near 1: it takes `expm1(x)` as
`exp(x) - 1`, and adds thousands of terms one after the other. So an operator is listed here only
if the sweep in the tests shows it right on tiny, huge, offset, signed-zero and non-finite values.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.containers import leaves, tensors_in

WIDE = torch.float32, torch.float64
HALVES = torch.bfloat16, torch.float16
_COMPUTED = (*WIDE, *HALVES, torch.int64, torch.int32, torch.bool)
_MOVED = (*_COMPUTED, torch.uint8)


def names(*families: str, home: str = "aten") -> frozenset[str]:
    """`names("abs add.Tensor")` holds "aten.abs.default" and "aten.add.Tensor"."""
    given = [name for family in families for name in family.split()]
    return frozenset(f"{home}.{name}" + ("" if "." in name else ".default") for name in given)


# These compute nothing. Inductor must see them to know which tensors share memory.
VIEWS = names(
    "reshape expand permute squeeze squeeze.dim squeeze.dims unsqueeze slice.Tensor",
    "select.int split.Tensor split_with_sizes unbind.int diagonal unfold as_strided copy_",
)
MOVES = names(
    "clone copy cat constant_pad_nd slice_scatter select_scatter repeat roll lift_fresh_copy",
    "full scalar_tensor empty.memory_format",
) | names("rev iota convert_element_type", home="prims")
_COMPARISONS = " ".join(
    f"{name}.{other}"
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
    for other in ("Tensor", "Scalar")
)
_SCALINGS = names("mul.Tensor mul.Scalar div.Tensor div.Scalar")
_EXTREMES = names("amax amin")
ARITHMETIC = (
    _SCALINGS
    | _EXTREMES
    | names(
        "add.Tensor add.Scalar sub.Tensor neg abs sign maximum minimum relu where.self",
        _COMPARISONS,
        "logical_and logical_or logical_xor logical_not",
        "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor bitwise_not",
        "any any.dim any.dims",
    )
    | names("sum", home="prims")  # Only our decomposition makes it, where it is exact enough.
)
OF_FLOATS = names(
    "reciprocal sqrt rsqrt exp exp2 log log2 log10 log1p sin cos tan tanh sigmoid",
    "asin acos atan atan2 hypot pow.Tensor_Tensor floor ceil round trunc isnan isinf",
)
FUSIBLE = VIEWS | MOVES | ARITHMETIC | OF_FLOATS


def is_fusible(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
    """Whether Inductor's code is known to be right for this use of an operator."""
    if name in VIEWS:
        return True
    given, made = tensors_in((args, kwargs)), tensors_in(result)
    dtypes = {tensor.dtype for tensor in (*given, *made)}
    if name not in FUSIBLE or not dtypes.issubset(_MOVED if name in MOVES else _COMPUTED):
        return False
    if name in MOVES:
        return _moves_exactly(name, args, given, made[0])
    if kwargs.get("alpha", 1) != 1 or (name == "aten.add.Scalar" and len(args) > 2):
        return False  # Torch rounds the product and the sum once.
    values = {tensor.dtype for tensor in given} - {torch.bool}
    if name in OF_FLOATS and not (values and all(dtype.is_floating_point for dtype in values)):
        return False
    if name == "prims.sum.default" or not values:
        return name not in _EXTREMES  # Of booleans, Inductor's code for them may not compile.
    if dtypes.intersection(HALVES) and len(values) > 1:
        return False  # Torch's kernels differ in whether they round the other operand first.
    numbers = [x for x in args[:2] if type(x) in (int, float)]
    rounds_late = name in _SCALINGS
    return all(_suits(number, dtype, rounds_late) for number in numbers for dtype in values)


def has_swept_dtypes(*values: Any) -> bool:
    return all(tensor.dtype in _MOVED for tensor in tensors_in(values))


def _moves_exactly(name: str, args: Sequence[Any], given: list[Tensor], made: Tensor) -> bool:
    if name == "aten.roll.default":
        shifts, dims = args[1], args[2] if len(args) > 2 else ()
        pairs = zip(shifts, dims, strict=False)
        is_near = all(type(shift) is int and abs(shift) < made.shape[dim] for shift, dim in pairs)
        return is_near and 0 < len(dims) == len({dim % made.dim() for dim in dims})
    if name == "aten.cat.default" and not all(x.dim() == made.dim() for x in given):
        return False  # Torch passes over an empty vector.
    if name in ("aten.full.default", "aten.scalar_tensor.default"):
        return _suits(args[-1], made.dtype)
    if name == "aten.constant_pad_nd.default":
        return all(_suits(x, made.dtype) for x in leaves(args[2:]))
    return all(_converts_exactly(tensor.dtype, made.dtype) for tensor in given)


def _converts_exactly(source: torch.dtype, target: torch.dtype) -> bool:
    """C++ leaves it open what integer a NaN becomes, and a detour through float32 rounds twice."""
    if source == target or torch.bool in (source, target):
        return True
    if target in HALVES and torch.__version__ < "2.13":
        return False  # Its Inductor leaves out the rounding if the result is widened again.
    if source in HALVES or target in HALVES:
        return torch.float32 in (source, target)
    return target in WIDE or (target == torch.int64 and not source.is_floating_point)


def _suits(number: Any, dtype: torch.dtype, rounds_late: bool = False) -> bool:
    """Whether a Python number beside a tensor means the same to torch and to Inductor."""
    if type(number) not in (int, float) or dtype == torch.bool:
        return True
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return type(number) is float or limits.min <= number <= limits.max
    if number == 0 or not math.isfinite(number):
        return True
    floats = torch.finfo(dtype)
    if not floats.tiny <= abs(number) <= floats.max:
        return False
    return dtype in WIDE or rounds_late or (math.frexp(number)[0] * 2 / floats.eps).is_integer()
