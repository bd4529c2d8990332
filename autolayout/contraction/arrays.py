"""A call of `numpy.einsum` as one of ours. NumPy itself says what the result must be like.

It makes the call on at most two indices of each label, which shows the result's dtype, order and
type. Whatever it refuses there, it gets whole, and so raises its own error.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autolayout.contraction.api import einsum
from autolayout.contraction.arguments import can_share, equation_of, most_converted_whole, read_call
from autolayout.contraction.backend import equation_of_tensordot
from autolayout.contraction.planning.equation import LETTERS, Equation, EquationError, parse
from autolayout.contraction.runtime import overflow
from autolayout.contraction.runtime.aliasing import may_overlap
from autolayout.contraction.runtime.stored import Converted
from autolayout.settings import current
from autolayout.support.interrupts import own
from autolayout.support.strides import order_of
from autolayout.support.tables import BoundedTable

# A patch replaces them only after it has imported this module.
numpy_einsum, numpy_tensordot = np.einsum, np.tensordot

TUNED_FROM_PRODUCTS = 1 << 16  # NumPy's own loop makes fewer in the time of converting operands.
_TENSORDOT_FROM = 1 << 22  # BLAS makes fewer in that time. An element that is read counts as 16.

_ARRAYS = (np.ndarray, np.memmap)
_CONVERTIBLE = (list, tuple, int, float, complex, np.generic)
_MAX_PROBED_LABELS = 14
_AFFORDABLE_PRODUCTS = 1 << 30  # NumPy's own loop takes a few seconds for these.
_WIDE_BYTES = {"b": 2, "i": 8, "u": 8, "f": 4}  # By kind: from this size on, overflow is rare.
_BEYOND_TORCH = {ord(letter): 0x100 + ord(letter) for letter in LETTERS}
_DTYPES = "float16 float32 float64 complex64 complex128 int8 int16 int32 int64 uint8"
# Unsigned numbers wrap around as signed ones do.
_COMPUTED_AS = {np.dtype(name): np.dtype(name) for name in _DTYPES.split()} | {
    np.dtype(f"uint{bits}"): np.dtype(f"int{bits}") for bits in (16, 32, 64)
}


class _Form(NamedTuple):
    shape: tuple[int, ...]
    like: Any  # NumPy's result for the probe.
    dtype: np.dtype[Any]  # That of the arithmetic.
    is_checked: bool  # We have intermediates that NumPy lacks, and it could make the call again.


_forms: BoundedTable[tuple[_Form | None]] = BoundedTable(4096)


def contract(arguments: tuple[Any, ...], out: Any, optimize: Any, options: dict[str, Any]) -> Any:
    """The result, or None for a call that is left to NumPy."""
    if (settings := current()).mode == "off" and settings.memory_limit is None:
        return None
    try:
        text, arrays = _read(arguments)
        given = arrays if out is None else [*arrays, out]
        if not all(type(x) in _ARRAYS for x in given):
            return None
        if math.prod([x.size for x in arrays]) < TUNED_FROM_PRODUCTS:
            return None
        layouts = [(x.shape, x.strides, x.dtype) for x in given]
        key = text, out is None, repr(optimize), *options.items(), *layouts
        (form,) = _forms.get(key) or _forms.remember(
            key, (_form(text, arrays, out, optimize, options),)
        )
    except own(EquationError, TypeError, ValueError, IndexError, KeyError):
        return None
    if form is None or (out is not None and not out.flags.writeable):
        return None
    result = np.empty_like(form.like, shape=form.shape, subok=False) if out is None else out
    dtype = _COMPUTED_AS[form.dtype]
    path = optimize if isinstance(optimize, list) and optimize[:1] == ["einsum_path"] else None
    if dtype.kind in "iu":  # With its own labels, torch would widen some sums.
        text = text.translate(_BEYOND_TORCH)
    most = most_converted_whole(None)
    with torch.autocast("cpu", enabled=False), np.errstate(all="ignore"):
        operands = [_as(x, form.dtype, dtype, most // len(arrays)) for x in arrays]
        if result.dtype == dtype and can_share(result) and min(result.strides, default=1) > 0:
            einsum(text, *operands, out=result, optimize=path)
        elif result.size * dtype.itemsize > most:
            einsum(text, *operands, out=_converted(result, form.dtype, dtype), optimize=path)
        else:
            made = einsum(text, *operands, optimize=path).numpy().view(form.dtype)
            np.copyto(result, made, casting="unsafe")
        if form.is_checked and _is_spoilt(text, result, operands, is_given=out is not None):
            return None
    return result if out is not None or isinstance(form.like, np.ndarray) else result[()]


def tensordot(a: Any, b: Any, axes: Any) -> Any:
    """The result, or None for a call that is left to NumPy."""
    if type(a) not in _ARRAYS or type(b) not in _ARRAYS or a.size * b.size < _TENSORDOT_FROM:
        return None
    try:
        text = equation_of_tensordot(a.shape, b.shape, axes)
    except own(TypeError, ValueError):
        return None
    terms = text.partition("->")[0].replace(",", "")
    products = math.prod(dict(zip(terms, a.shape + b.shape, strict=True)).values())
    is_blas = all(x.dtype.kind in "fc" and x.itemsize > 2 for x in (a, b))
    if not is_blas or text.endswith(">") or products + 16 * (a.size + b.size) < _TENSORDOT_FROM:
        return None
    return contract((text, a, b), None, False, {"order": "C"})


def _is_spoilt(text: str, result: np.ndarray, operands: list[Any], is_given: bool) -> bool:
    """Whether an intermediate may have overflowed, and the operands are still as they were."""
    made, *given = read_call(text, (result, *operands))[1]
    return overflow.is_suspect(made, given) and not (is_given and may_overlap(made, given))


def _as(array: np.ndarray, cast: np.dtype[Any], viewed: np.dtype[Any], most_bytes: int) -> Any:
    if array.dtype == cast or array.size * cast.itemsize <= most_bytes:
        return array.astype(cast, copy=False).view(viewed)
    return _converted(array, cast, viewed)


def _converted(array: np.ndarray, cast: np.dtype[Any], viewed: np.dtype[Any]) -> Converted:
    """Its blocks have the order that `astype` would give the whole."""
    order = order_of(array.shape, [abs(step) for step in array.strides])
    return Converted.of_array(array, cast, viewed, order)


def _read(arguments: tuple[Any, ...]) -> tuple[str, list[Any]]:
    text, *operands = arguments
    if not isinstance(text, str):
        text, operands = equation_of(arguments), list(arguments[:-1:2])
    return text, [np.asarray(x) if isinstance(x, _CONVERTIBLE) else x for x in operands]


def _form(
    text: str, arrays: Sequence[Any], out: Any, optimize: Any, options: dict[str, Any]
) -> _Form | None:
    equation = parse(text, tuple([x.ndim for x in arrays]))
    sizes = equation.sizes([x.shape for x in arrays])
    shape = tuple([sizes[label] for label in equation.output])
    is_view = len(arrays) == 1 and len(sizes) == len(shape)
    if is_view or math.prod(sizes.values()) < max(TUNED_FROM_PRODUCTS, 1):
        return None
    if not equation.suits_torch or (out is not None and out.shape != shape):
        return None
    if optimize is not False and len(arrays) > 2:  # The result's order follows from the path.
        optimize = np.einsum_path(text, *arrays, optimize=optimize)[0]
    if str(options.get("order")).upper() == "A":  # A corner of an array is not contiguous.
        options = options | {"order": "F" if all(x.flags.f_contiguous for x in arrays) else "C"}
    probes = _probes(equation, arrays)
    corner = None if out is None else np.empty([min(n, 2) for n in shape], out.dtype)
    with np.errstate(all="ignore"):
        like = numpy_einsum(text, *probes, out=corner, optimize=optimize, **options)
    dtype = getattr(like, "dtype", object)
    if out is not None:
        wanted = options.get("dtype")
        dtype = np.result_type(*arrays, out) if wanted is None else wanted
    dtype = np.dtype(dtype).newbyteorder("=")
    if dtype not in _COMPUTED_AS or (optimize and _has_narrow_steps(arrays, dtype)):
        return None
    is_float = dtype.kind in "fc" and like.dtype.kind in "fc" and like.dtype in _COMPUTED_AS
    first, *others = map(set, equation.terms)
    has_steps = len(others) > 1 or any((first ^ x) - set(equation.output) for x in others)
    is_affordable = bool(optimize) or math.prod(sizes.values()) <= _AFFORDABLE_PRODUCTS
    return _Form(shape, like, dtype, is_float and has_steps and is_affordable)


def _has_narrow_steps(arrays: Sequence[Any], dtype: np.dtype[Any]) -> bool:
    """With `optimize`, NumPy makes each step in its inputs' own dtype, where it may overflow."""
    kinds = [x.dtype.newbyteorder("=") for x in arrays]
    return any(x != dtype and x.itemsize < _WIDE_BYTES.get(x.kind, 0) for x in kinds)


def _probes(equation: Equation, arrays: Sequence[Any]) -> list[Any]:
    """NumPy's own loop takes twice as long for each label, so some summed ones get one index."""
    labels = list(dict.fromkeys(equation.output + "".join(equation.terms)))
    kept = labels[: max(_MAX_PROBED_LABELS, len(equation.output))]
    return [
        x[(*[slice(1 + (label in kept)) for label in term], ...)]
        for x, term in zip(arrays, equation.terms, strict=True)
    ]
