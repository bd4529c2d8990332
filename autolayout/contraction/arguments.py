"""The forms in which people pass a call: sublists, a list of operands, NumPy arrays, options."""

import operator
import string
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autolayout.contraction.planning.equation import symbol
from autolayout.contraction.planning.optimizers import Optimize, read_optimize
from autolayout.contraction.runtime.stored import Converted, Stored, is_stored_array
from autolayout.errors import one_of
from autolayout.hardware.devices import with_index
from autolayout.hardware.memmaps import is_read_only, shared
from autolayout.settings import EINSUM_STRATEGIES, LAYOUTS, current, strategy_list
from autolayout.units import MemoryLimit, parse_limit

# Tuples, since Dynamo cannot trace a union of these types.
_NUMPY_TYPES = (np.ndarray, np.number, np.bool_)
_OPERAND_TYPES = (Tensor, *_NUMPY_TYPES)
_SUBLIST_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_CONVERTED_WHOLE_BYTES = 32 << 20
_LEAST_CONVERTED_WHOLE_BYTES = 16 << 10
_SHARE_OF_LIMIT = 64


class Options(NamedTuple):
    layout: str = "same"
    memory_limit: MemoryLimit | None = None
    device: torch.device | None = None
    strategies: tuple[str, ...] | None = None
    group: Any = None
    dtype: torch.dtype | None = None  # In a backward pass: what to convert the operands to.
    optimize: Optimize = None


Arguments = tuple[Any, Sequence[Any], Options, Tensor | None]  # Equation, operands, options, out.


def read_options(
    device: Any,
    memory_limit: Any,
    layout: str,
    strategies: Iterable[str] | None,
    group: Any,
    optimize: Any = None,
) -> Options:
    if strategies is not None:
        strategies = strategy_list(strategies, EINSUM_STRATEGIES)
    return Options(
        one_of("layout", layout, LAYOUTS),
        None if memory_limit is None else parse_limit(memory_limit),
        None if device is None else with_index(torch.device(device)),
        strategies,
        group,
        optimize=read_optimize(optimize),
    )


def read_call(equation: Any, operands: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The equation and the operands, with arrays as tensors. Torch judges whatever is left."""
    if operands and not isinstance(equation, str) and _is_operand(equation):
        equation, operands = equation_of((equation, *operands)), (equation, *operands)[:-1:2]
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    return equation, tuple([x if isinstance(x, Tensor) else _operand(x) for x in operands])


def most_converted_whole(limit: MemoryLimit | None) -> int:
    """Up to so many bytes, converting an array at once is quicker, and the limit hardly notices."""
    limit = limit or current().memory_limit
    if limit is None or limit.nbytes is None:
        return _CONVERTED_WHOLE_BYTES
    share = max(limit.nbytes // _SHARE_OF_LIMIT, _LEAST_CONVERTED_WHOLE_BYTES)
    return min(share, _CONVERTED_WHOLE_BYTES)


def with_small_conversions(operands: Sequence[Any], options: Options) -> Sequence[Any]:
    """The operands, with the conversions made that need no blocks. Ranks take no blocks at all."""
    count = sum(isinstance(x, Converted) for x in operands)
    if not count:
        return operands
    most = most_converted_whole(options.memory_limit) // count
    return tuple(
        x.read()
        if isinstance(x, Converted) and (x.nbytes <= most or options.group is not None)
        else x
        for x in operands
    )


def _is_operand(value: Any) -> bool:
    return isinstance(value, _OPERAND_TYPES) or is_stored_array(value)


def equation_of(arguments: tuple[Any, ...]) -> str:
    """For the sublist form. Labels beyond torch's letters get symbols that sort as they do."""
    has_output = len(arguments) % 2 == 1
    sublists = [
        list(map(_label, sublist)) for sublist in (*arguments[1::2], *arguments[-1:][:has_output])
    ]
    labels = {x for sublist in sublists for x in sublist if x is not Ellipsis}
    further = sorted(x for x in labels if x >= len(_SUBLIST_LETTERS))
    symbols = {x: symbol(rank) for rank, x in enumerate(further, len(_SUBLIST_LETTERS))}
    terms = [
        "".join(["..." if x is Ellipsis else symbols.get(x) or _SUBLIST_LETTERS[x] for x in each])
        for each in sublists
    ]
    return f"{','.join(terms[:-1])}->{terms[-1]}" if has_output else ",".join(terms)


def _label(given: Any) -> Any:
    if isinstance(given, str):
        raise TypeError(f"einsum: sublist label {given[:40]!r} is not an integer")
    if given is not Ellipsis and given < 0:
        raise ValueError(f"einsum: sublist label {given} is negative")
    return given if given is Ellipsis else operator.index(given)


def as_tensor(value: Any, may_be_written: bool = False) -> Tensor:
    """A tensor or an array as a tensor. Writing to a read-only array would crash the process."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, _NUMPY_TYPES):
        raise TypeError(f"expected a tensor or a NumPy array, not {type(value).__name__}")
    tensor = _operand(value)
    if isinstance(tensor, Converted):
        return tensor.read()
    return tensor.clone() if may_be_written and is_read_only(tensor) else tensor


def _operand(value: Any) -> Any:
    if not isinstance(value, _NUMPY_TYPES):
        return Stored.of(value) if is_stored_array(value) else value
    if torch.compiler.is_compiling():
        return torch.as_tensor(value)
    if isinstance(value, np.generic):
        return torch.from_numpy(np.array(value))
    if can_share(value):
        return shared(value)
    native = value.dtype.newbyteorder("=")
    return Converted.of_array(value, native, native, tuple(range(value.ndim)))


def can_share(array: np.ndarray) -> bool:
    whole_steps = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    return whole_steps and array.dtype.isnative and array.flags.aligned


def read_out(out: Any) -> Any:
    """`out` as a tensor that shares its memory, or as a `Stored`."""
    if out is None or isinstance(out, Tensor | Converted):
        return out
    if is_stored_array(out):
        return Stored.of(out)
    if not isinstance(out, np.ndarray):
        kinds = "a tensor or a NumPy array, or an array of h5py or zarr"
        raise TypeError(f"einsum: out must be {kinds}, not {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("einsum: out is read-only")
    if not can_share(out):
        raise ValueError("einsum: out must be aligned, in native byte order, with strides above 0")
    return shared(out)
