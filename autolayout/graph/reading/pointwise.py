"""The functions of torch that a nest can compute. Each recogniser has its function's signature.

It gets nodes for tensors, and returns an expression. It returns None, or fails to take the
arguments, for a call that is left to torch.
"""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autolayout.graph import nodes
from autolayout.graph.expressions import Apply, Cat, Contract, Flip, Reduce, Roll
from autolayout.graph.formulas import Place
from autolayout.graph.nodes import Node
from autolayout.graph.sizes import Form, Open
from autolayout.layers.fused.arithmetic import has_operator
from autolayout.layers.fused.nest import FUNCTIONS
from autolayout.support.dtypes import FUSED_DTYPES
from autolayout.support.interrupts import own

_REALS = torch.float32, torch.float64
_INEXACT = *_REALS, torch.complex64, torch.complex128
_LOADED = *FUSED_DTYPES, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_SYNONYMS = {
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "absolute": "abs",
    "mod": "remainder",
    **{f"arc{x}": f"a{x}" for x in ("sin", "cos", "tan", "tan2")},
    **{f"logical_{x}": x for x in ("and", "or", "not")},
    "invert": "not",
    "iand": "and",
    "ior": "or",
    "ipow": "pow",
    "imod": "remainder",
    "conj_physical": "conj",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
}
_UNARY = "neg abs sqrt rsqrt reciprocal sigmoid floor ceil trunc round sign conj real imag angle"

_recognisers: dict[str, Callable[..., Any]] = {}


def recognised(name: str, args: Any, kwargs: Any, plain: Node) -> Node | None:
    """`plain` is the call by torch. Its inputs become those of the result."""
    name = _SYNONYMS.get(name, name)
    is_usual = plain.dtype in FUSED_DTYPES and all(x.dtype in _LOADED for x in plain.inputs)
    if name not in _recognisers or not is_usual or plain.op.template.autocast:
        return None
    try:
        found = _recognisers[name](name, plain.form, *args, **kwargs)
    except own(TypeError, AttributeError):
        return None
    if found is None:
        return None
    op = nodes.Fused(_placed(found, plain.inputs))
    return Node(plain.name, op, list(plain.inputs), plain.form, plain=plain, fused=[name])


def _placed(part: Any, inputs: list[Node]) -> Any:
    if type(part) is Node:
        return Place(inputs.index(part))
    if not isinstance(part, tuple):
        return part
    return tuple.__new__(type(part), [_placed(x, inputs) for x in part])


def _recognises(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _recognisers.update(dict.fromkeys(names, function))
        return function

    return register


def _is_number(x: Any) -> bool:
    return type(x.op) is nodes.Number if type(x) is Node else not isinstance(x, tuple)


def _apply(name: str, given: Any, *operands: Any, dtype: Any = None) -> Apply:
    """Raises `TypeError` for what it cannot convert as torch does."""
    largest = torch.finfo(given).max if given != torch.bool else 1
    for x in operands:
        kind: Any = getattr(x, "dtype", None)
        if type(x) in (int, float, complex, bool):
            fits = (given.is_complex or type(x) is not complex) and not largest < abs(x) < math.inf
            fits &= type(x) is not int or abs(x) < 2**53
        else:
            fits = type(x) is Open or isinstance(x, tuple | Node)
            fits &= kind is None or given.is_complex or not kind.is_complex
            fits &= given != torch.bool or kind == torch.bool
        if not fits or not has_operator(name, given):
            raise TypeError
    return Apply(name, operands, given, dtype or given)


def _promoted(*operands: Any) -> torch.dtype:
    def stand_in(x: Any) -> Any:
        if type(x) is Open:
            return x.kind(1)
        if type(x) is not Node:
            return x
        return (
            1.0 if _is_number(x) else torch.empty((1,) * bool(x.shape), dtype=x.dtype, device="cpu")
        )

    return torch.result_type(*map(stand_in, operands))


@_recognises(*_UNARY.split(), *(x for x, count in FUNCTIONS.items() if count == 1))
def _unary(name: str, out: Form, input: Node) -> Any:
    given: Any = input.dtype if input.dtype in _INEXACT else out.dtype
    return _apply(name, given, input, dtype=out.dtype)


@_recognises("add", "sub")
def _add(name: str, out: Form, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return _binary(name, out, input, other) if type(alpha) in (int, float) and alpha == 1 else None


@_recognises("mul", "div", "atan2", "hypot", "fmod", "remainder", "maximum", "minimum")
def _binary(name: str, out: Form, input: Any, other: Any) -> Any:
    """An operator that writes in place may compute in another dtype than its result's."""
    promoted = _promoted(input, other)
    is_usual = promoted == out.dtype or promoted not in _INEXACT
    return _apply(name, out.dtype, input, other) if is_usual else None


@_recognises("truediv")
def _divide(name: str, out: Form, input: Any, other: Any) -> Any:
    """Torch takes `2 / x` as `x.reciprocal() * 2`."""
    if not _is_number(input):
        return _binary("div", out, input, other)
    own_dtype = other.dtype if other.dtype in _INEXACT else torch.get_default_dtype()
    return _apply("mul", out.dtype, _apply("reciprocal", own_dtype, other), input)


@_recognises("pow", "square")
def _power(name: str, out: Form, input: Any, exponent: Any = 2) -> Any:
    is_rare = out.dtype.is_complex and not (type(exponent) in (int, float) and exponent in (2, 3))
    return None if is_rare or type(exponent) is Open else _binary("pow", out, input, exponent)


@_recognises("lt", "le", "gt", "ge", "eq", "ne")
def _compare(name: str, out: Form, input: Any, other: Any) -> Any:
    is_usual = (given := _promoted(input, other)) in _REALS and out.dtype == torch.bool
    return _apply(name, given, input, other, dtype=out.dtype) if is_usual else None


@_recognises("and", "or", "not")
def _logic(name: str, out: Form, /, *operands: Any) -> Any:
    return _apply(name, out.dtype, *operands)


@_recognises("complex", "polar")
def _pair(name: str, out: Form, first: Node, second: Node, /) -> Any:
    return _apply(name, out.dtype.to_real(), first, second, dtype=out.dtype)


@_recognises("where")
def _where(name: str, out: Form, first: Node, second: Any, other: Any, /) -> Any:
    return _apply("where", out.dtype, first, second, other) if first.dtype == torch.bool else None


@_recognises("masked_fill")
def _masked_fill(name: str, out: Form, input: Node, mask: Node, value: Any) -> Any:
    is_usual = _is_number(value) or value.dtype == out.dtype
    return _where(name, out, mask, value, input) if is_usual else None


@_recognises("setitem")
def _assign(name: str, out: Form, input: Node, mask: Node, value: Any, /) -> Any:
    is_usual = mask.shape == out.shape and _is_number(value)
    return _where(name, out, mask, value, input) if is_usual else None


@_recognises("clamp", "clamp_min")
def _clamp(name: str, out: Form, input: Node, min: Any = None, max: Any = None) -> Any:
    found: Any = input
    for step, bound in (("maximum", min), ("minimum", max)):
        found = found if bound is None else _apply(step, out.dtype, found, bound)
    return found if input.dtype == out.dtype else None


@_recognises("clamp_max")
def _clamp_max(name: str, out: Form, input: Node, max: Any) -> Any:
    return _clamp(name, out, input, None, max)


@_recognises("relu")
def _relu(name: str, out: Form, input: Node, inplace: bool = False) -> Any:
    return _clamp(name, out, input, 0)


@_recognises("addcmul", "addcdiv")
def _add_scaled(
    name: str, out: Form, input: Node, tensor1: Node, tensor2: Node, *, value: Any = 1
) -> Any:
    term = _apply(name[4:], out.dtype, _apply("mul", out.dtype, value, tensor1), tensor2)
    is_usual = input.dtype == tensor1.dtype == tensor2.dtype in _REALS
    return _apply("add", out.dtype, input, term) if is_usual else None


@_recognises("to", "float", "double", "cfloat", "cdouble", "type_as", "type")
def _cast(name: str, out: Form, input: Node, /, *_: Any, **__: Any) -> Any:
    return None if input.dtype == out.dtype else _apply("copy", out.dtype, input)


@_recognises("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones")
@_recognises("empty", "empty_like", "new_empty")
def _blank(name: str, out: Form, /, *_: Any, **options: Any) -> Any:
    return _full(name, out, None, float("ones" in name), **options)


@_recognises("full", "full_like")
def _full(name: str, out: Form, size: Any, fill_value: Any, **options: Any) -> Any:
    is_usual = _is_number(fill_value) and options.keys() <= {"dtype", "device", "memory_format"}
    return _apply("copy", out.dtype, fill_value) if is_usual else None


def _dims(given: Any, rank: int) -> tuple[int, ...]:
    """Without any, all."""
    listed = given if isinstance(given, Sequence) else [] if given is None else [given]
    if not rank or any(type(dim) is not int for dim in listed):
        raise TypeError
    return tuple([dim % rank for dim in listed] or range(rank))


@_recognises("sum", "mean", "amax", "amin")
def _reduce(
    name: str, out: Form, input: Node, dim: Any = None, keepdim: bool = False, **numpy: Any
) -> Any:
    dim, keepdim = numpy.pop("axis", dim), numpy.pop("keepdims", keepdim)
    is_usual = not numpy and input.dtype == out.dtype != torch.bool
    return Reduce(name, input, _dims(dim, len(input.shape)), keepdim) if is_usual else None


@_recognises("max", "min")
def _extreme(name: str, out: Form, input: Node, other: Any = None, /) -> Any:
    if other is None:
        return _reduce(f"a{name}", out, input)
    return _binary(f"{name}imum", out, input, other) if type(other) is Node else None


@_recognises("norm", "linalg_norm", "linalg_vector_norm")
def _norm(
    name: str, out: Form, input: Node, order: Any = None, /, dim: Any = None, keepdim: bool = False
) -> Any:
    """With the order 2, the norm of a matrix is another."""
    dims = _dims(dim, len(input.shape))
    if input.dtype not in _REALS or not (order is None or (order == 2 and len(dims) == 1)):
        return None
    if all(input.shape[x] == 1 for x in dims):  # Torch then squares nothing.
        return None
    squares = _apply("mul", out.dtype, input, input)
    return _apply("sqrt", out.dtype, Reduce("sum", squares, dims, keepdim))


@_recognises("roll")
def _roll(name: str, out: Form, input: Node, shifts: Any, dims: Any = ()) -> Any:
    steps = shifts if isinstance(shifts, Sequence) else [shifts]
    axes = _dims(dims, len(out.shape))
    is_usual = len(steps) == len(axes) == len(set(axes)) and Node not in map(type, steps)
    return Roll(input, tuple(zip(axes, steps, strict=True))) if is_usual else None


@_recognises("flip")
def _flip(name: str, out: Form, input: Node, *given: Any, dims: Any = ()) -> Any:
    dims = dims or (given[0] if len(given) == 1 else given)
    return Flip(input, _dims(dims, len(out.shape))) if dims not in ((), []) else None


@_recognises("cross", "linalg_cross")
def _cross(name: str, out: Form, input: Node, other: Node, dim: Any = None) -> Any:
    if (dim is None and name == "cross") or len(input.shape) != len(other.shape):
        return None
    (axis,) = _dims(-1 if dim is None else dim, len(out.shape))
    first, second = (
        _apply("mul", out.dtype, Roll(input, ((axis, x),)), Roll(other, ((axis, -x),)))
        for x in (-1, 1)
    )
    return _apply("sub", out.dtype, first, second) if out.dtype in _REALS else None


@_recognises("cat", "stack")
def _cat(name: str, out: Form, tensors: Sequence[Node], dim: int = 0) -> Any:
    rank = len(out.shape) - (name == "stack")
    if any(x.dtype != out.dtype or len(x.shape) != rank or 0 in x.shape for x in tensors):
        return None
    return Cat(tuple(tensors), *_dims(dim, len(out.shape)), name == "stack")  # type: ignore[call-arg, arg-type]


@_recognises("matmul", "mm", "bmm", "mv", "dot")
def _matmul(name: str, out: Form, input: Node, other: Node, /) -> Any:
    left, right = len(input.shape), len(other.shape)
    batch = string.ascii_uppercase[: max(left, right, 2) - 2]
    rows, columns = "i" * (left > 1), "j" * (right > 1)
    first, second = f"{batch}{rows}k"[-left:], f"{batch}k{columns}"[-right:]
    return _contract(out, (input, other), (first, second), batch + rows + columns)


@_recognises("einsum")
def _einsum(name: str, out: Form, equation: str, /, *operands: Any) -> Any:
    operands = tuple(operands[0]) if isinstance(operands[0], Sequence) else operands
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow:
        return None

    def spelt(labels: str, rank: int) -> str:
        return labels.replace("...", string.digits[10 + len(labels) - 3 - rank :])

    labels = [spelt(x, len(y.shape)) for x, y in zip(terms.split(","), operands, strict=True)]
    return _contract(out, operands, labels, spelt(result, len(out.shape)))


def _contract(out: Form, operands: Any, labels: Any, result: str) -> Any:
    for x, own_labels in zip(operands, labels, strict=True):
        if x.dtype != out.dtype or len(set(own_labels)) != len(x.shape) or x.dtype == torch.bool:
            return None
    return Contract(operands, tuple(labels), result)
