"""Binds the operations that are no kernels to torch's own operators."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from autolayout.hardware.allocation import copy_into
from autolayout.program.operations import (
    Copy,
    Dim,
    Library,
    Matmul,
    Multiply,
    MultiplySum,
    Operation,
    Sum,
    shifts,
)
from autolayout.program.program import Program, Role
from autolayout.program.windows import Window
from autolayout.support.strides import is_contiguous
from autolayout.targets.target import Action, Slots
from autolayout.torch_api.profiling import logger, named_range

Getter = Callable[[Any], Any]  # Of the slots.

# By the text of their calls. Programs for other sizes often need the same.
_constants: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


def bind(operation: Operation, program: Program) -> Action:
    """A function that carries the operation out, and decides nothing."""
    return _BINDERS[type(operation)](operation, program)


def bind_allocating(program: Program) -> Callable[[Sequence[Tensor]], Tensor] | None:
    """The program as a function of its inputs, if it is one torch operator that can allocate.

    That spares a tiny call a third of its time.
    """
    match program.operations, program.results:
        case [Library(windows, call, makes)], [result] if makes == result.slot and _are_inputs(
            windows, program
        ):
            function = call.bound()
            return lambda inputs: function(*inputs)
        case [Matmul((left, right, target), (), ())], [result]:
            product = torch.mm if len(target.shape) == 2 else torch.bmm
            x, y = _getters((left, right), program)
            return _as_result(lambda inputs: product(x(inputs), y(inputs)), target, result)
        case [Sum((source, target), False)], [result]:
            read, axes, dtype = getter(source, program), _summed_axes(target), target.dtype
            summing = lambda inputs: torch.sum(read(inputs), axes, dtype=dtype)  # noqa: E731
            return _as_result(summing, _where_kept(target, target), result)
    return None


def _are_inputs(windows: Sequence[Any], program: Program) -> bool:
    wholes = [
        Window(slot, x.dtype, 0, x.shape, x.strides) for slot, x in enumerate(program.buffers)
    ]
    return list(windows) == wholes[:-1]


def _as_result(call: Getter, made: Window, result: Window) -> Getter | None:
    """`call` returns a contiguous tensor in the shape of `made`."""
    shape, strides = result.shape, result.strides
    if not is_contiguous(made.shape, made.strides):
        return None
    if (shape, strides) == (made.shape, made.strides):
        return call
    return lambda inputs: call(inputs).as_strided(shape, strides)


def getter(window: Window | None, program: Program) -> Getter:
    if window is None:
        return lambda slots: None
    slot, dtype, offset, shape, strides = window
    if slot in program.arena.starts:
        start = program.arena.starts[slot] // dtype.itemsize + offset
        return lambda slots: slots[-1][dtype].as_strided(shape, strides, start)
    if offset:
        return lambda slots: (x := slots[slot]).as_strided(
            shape, strides, x.storage_offset() + offset
        )
    if program.buffers[slot][2:] == (shape, strides):
        return itemgetter(slot)
    return lambda slots: slots[slot].as_strided(shape, strides)


def _getters(windows: Sequence[Window | None], program: Program) -> list[Getter]:
    return [getter(window, program) for window in windows]


def _shifted(tensor: Tensor, shift: int) -> Tensor:
    return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + shift)


def _summed_axes(target: Window) -> list[int]:
    return [axis for axis, stride in enumerate(target.strides) if not stride]


def _where_kept(window: Window, target: Window) -> Window:
    """A window without the dimensions that are summed on the way to `target`."""
    shape, strides = (tuple(itertools.compress(x, target.strides)) for x in window[-2:])
    return window._replace(shape=shape, strides=strides)


def _copy(operation: Copy, program: Program) -> Action:
    source, target = _getters(operation.windows, program)
    nbytes = operation.windows[1].nbytes()

    def call(slots: Slots) -> None:
        logger.debug("%s: copy of %d bytes", program.name, nbytes)
        with named_range("copy"):
            copy_into(target(slots), source(slots))

    return call


def _sum(operation: Sum, program: Program) -> Action:
    (source, target), by_slices = operation
    axes, write = _summed_axes(target), getter(_where_kept(target, target), program)
    if not by_slices:
        read = getter(source, program)
        return lambda slots: torch.sum(read(slots), axes, dtype=target.dtype, out=write(slots))
    first_slice = getter(_where_kept(source, target), program)
    terms = shifts([Dim("", source.shape[axis], (source.strides[axis],)) for axis in axes], 1)

    def call(slots: Slots) -> None:
        first, second, *others = [_shifted(first_slice(slots), shift) for (shift,) in terms]
        total = torch.add(first, second, out=write(slots))
        for other in others:
            total.add_(other)

    return call


def _multiply(operation: Multiply, program: Program) -> Action:
    x, y, z = _getters(operation.windows, program)
    further_terms = shifts(operation.terms, 2)[1:]

    def call(slots: Slots) -> None:
        left, right = x(slots), y(slots)
        total = torch.mul(left, right, out=z(slots))
        for left_shift, right_shift in further_terms:
            total.addcmul_(_shifted(left, left_shift), _shifted(right, right_shift))

    return call


def _multiply_sum(operation: MultiplySum, program: Program) -> Action:
    (left, right, target, scratch), axis = operation
    axes, rows, dtype = _summed_axes(target), scratch.shape[axis], target.dtype
    shape = tuple([n if s else 1 for n, s in zip(target.shape, target.strides, strict=True)])
    written = target._replace(shape=shape, strides=tuple([s or 1 for s in target.strides]))
    x, y, z, room = _getters((left, right, written, scratch), program)

    def whole(slots: Slots) -> None:
        products = torch.mul(x(slots), y(slots), out=room(slots))
        torch.sum(products, axes, True, dtype=dtype, out=z(slots))

    def by_blocks(slots: Slots) -> None:
        buffer, blocks = room(slots), [get(slots).split(rows, axis) for get in (x, y, z)]
        for first, second, total in zip(*blocks, strict=True):
            products = torch.mul(first, second, out=buffer.narrow(axis, 0, first.size(axis)))
            torch.sum(products, axes, True, dtype=dtype, out=total)

    return whole if rows == left.shape[axis] else by_blocks


def _matmul(operation: Matmul, program: Program) -> Action:
    (left, right, target), looped, terms = operation
    getters = x, y, z = _getters(operation.windows, program)
    is_batched = len(target.shape) == 3
    product = torch.bmm if is_batched else torch.mm
    if not (looped or terms):
        return lambda slots: product(x(slots), y(slots), out=z(slots))
    accumulate = Tensor.baddbmm_ if is_batched else Tensor.addmm_

    def call(slots: Slots) -> None:
        x, y, z = firsts = [get(slots) for get in getters]
        x_at, y_at, z_at = map(Tensor.storage_offset, firsts)
        offsets = shifts(terms, 3)
        for i, j, k in shifts(looped, 3):
            out = z.as_strided(target.shape, target.strides, z_at + k)
            for term in offsets:
                first = x.as_strided(left.shape, left.strides, x_at + i + term[0])
                second = y.as_strided(right.shape, right.strides, y_at + j + term[1])
                if term is offsets[0]:
                    product(first, second, out=out)
                else:
                    accumulate(out, first, second)

    return call


def _library(operation: Library, program: Program) -> Action:
    windows, call, makes = operation
    function, getters = call.bound(), _getters(windows, program)
    if makes is None:
        return lambda slots: function(*[get(slots) for get in getters])
    if program.buffers[makes].role is Role.CONSTANT:
        function = _remembering(function, repr((call, torch.get_default_dtype())))
    return lambda slots: slots.__setitem__(makes, function(*[get(slots) for get in getters]))


def _remembering(function: Callable[[], Tensor], key: str) -> Callable[[], Tensor]:
    held: list[Tensor] = []

    def value() -> Tensor:
        if not held:
            known = _constants.get(key)
            held.append(_constants.setdefault(key, function()) if known is None else known)
        return held[0]

    return value


_BINDERS: dict[type, Callable[[Any, Program], Action]] = {
    Copy: _copy,
    Sum: _sum,
    Multiply: _multiply,
    MultiplySum: _multiply_sum,
    Matmul: _matmul,
    Library: _library,
}
