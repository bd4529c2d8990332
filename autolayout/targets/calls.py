"""Binds each operation of a program to torch's operators, or through `launches` to kernels."""

import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction.planning.paths import Path
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.torch_rules import along
from autolayout.hardware.allocation import copy_into
from autolayout.program.operations import (
    Copy,
    Dim,
    Launch,
    Matmul,
    Multiply,
    MultiplySum,
    Operation,
    Pieces,
    Program,
    Sum,
    TorchEinsum,
    Window,
    shifts,
)
from autolayout.support.strides import is_contiguous
from autolayout.targets.cpu import launches
from autolayout.torch_api.profiling import logger, named_range

Slots = Sequence[Tensor]  # The operands, the result, and the workspace in two dtypes.
Call = Callable[[Slots], Any]
Getter = Callable[[Slots], Tensor]


def bind(operation: Operation, problem: Problem) -> Call:
    """A function that carries the operation out, and decides nothing."""
    return _BINDERS[type(operation)](operation, problem)


def bind_all(program: Program) -> list[Call]:
    """Kernels that follow each other run as one call."""
    calls = []
    for kind, group in itertools.groupby(program.operations, type):
        operations: list[Any] = list(group)
        if kind is Launch and len(operations) > 1:
            calls.append(launches.in_turn(operations, program.problem))
        else:
            calls += [bind(operation, program.problem) for operation in operations]
    return calls


def bind_allocating(operation: Operation, problem: Problem) -> Getter | None:
    """For a program of this one operation: a function of the operands alone, if there is one.

    Letting torch allocate the result spares a tiny call a third of its time.
    """
    match operation:
        case TorchEinsum(path, returns_result=True):
            return _torch_einsum(path, problem)
        case Matmul(left, right, target, (), ()):
            product = torch.mm if len(target.shape) == 2 else torch.bmm
            x, y = _getter(left, problem), _getter(right, problem)
            return _as_result(lambda slots: product(x(slots), y(slots)), target, problem)
        case Sum(source, target, False):
            read, axes, dtype = _getter(source, problem), _summed_axes(target), target.dtype
            call = lambda slots: torch.sum(read(slots), axes, dtype=dtype)  # noqa: E731
            return _as_result(call, _where_kept(target, target), problem)
    return None


def _as_result(call: Getter, made: Window, problem: Problem) -> Getter | None:
    """`call` returns a contiguous tensor in the shape of `made`."""
    shape, strides = problem.result.shape, problem.result.strides
    if not is_contiguous(made.shape, made.strides):
        return None
    if (shape, strides) == (made.shape, made.strides):
        return call
    return lambda slots: call(slots).as_strided(shape, strides)


def _getter(window: Window, problem: Problem) -> Getter:
    slot, _, offset, shape, strides = window
    result_slot = len(problem.operands)
    if slot > result_slot:
        return lambda slots: slots[slot].as_strided(shape, strides, offset)
    held = problem.result if slot == result_slot else problem.operands[slot]
    if held.shape == shape and held.strides == strides:
        return itemgetter(slot)
    return lambda slots: slots[slot].as_strided(shape, strides)


def _getters(windows: Sequence[Window], problem: Problem) -> list[Getter]:
    return [_getter(window, problem) for window in windows]


def _shifted(tensor: Tensor, shift: int) -> Tensor:
    return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + shift)


def _summed_axes(target: Window) -> list[int]:
    return [axis for axis, stride in enumerate(target.strides) if not stride]


def _where_kept(window: Window, target: Window) -> Window:
    """A window without the dimensions that are summed on the way to `target`."""
    shape, strides = (tuple(itertools.compress(x, target.strides)) for x in window[-2:])
    return window._replace(shape=shape, strides=strides)


def _copy(operation: Copy, problem: Problem) -> Call:
    source, target = _getters(operation, problem)
    nbytes = operation.target.elements() * operation.target.dtype.itemsize

    def call(slots: Slots) -> None:
        logger.debug("%s: copy of %d bytes", problem.equation.name, nbytes)
        with named_range("copy"):
            copy_into(target(slots), source(slots))

    return call


def _sum(operation: Sum, problem: Problem) -> Call:
    source, target, by_slices = operation
    axes, write = _summed_axes(target), _getter(_where_kept(target, target), problem)
    if not by_slices:
        read = _getter(source, problem)
        return lambda slots: torch.sum(read(slots), axes, dtype=target.dtype, out=write(slots))
    first_slice = _getter(_where_kept(source, target), problem)
    terms = shifts([Dim("", source.shape[axis], (source.strides[axis],)) for axis in axes], 1)

    def call(slots: Slots) -> None:
        first, second, *others = [_shifted(first_slice(slots), shift) for (shift,) in terms]
        total = torch.add(first, second, out=write(slots))
        for other in others:
            total.add_(other)

    return call


def _multiply(operation: Multiply, problem: Problem) -> Call:
    x, y, z = _getters(operation[:3], problem)
    further_terms = shifts(operation.terms, 2)[1:]

    def call(slots: Slots) -> None:
        left, right = x(slots), y(slots)
        total = torch.mul(left, right, out=z(slots))
        for left_shift, right_shift in further_terms:
            total.addcmul_(_shifted(left, left_shift), _shifted(right, right_shift))

    return call


def _multiply_sum(operation: MultiplySum, problem: Problem) -> Call:
    left, right, target, scratch, axis = operation
    axes, rows, dtype = _summed_axes(target), scratch.shape[axis], target.dtype
    shape = tuple([n if s else 1 for n, s in zip(target.shape, target.strides, strict=True)])
    written = target._replace(shape=shape, strides=tuple([s or 1 for s in target.strides]))
    x, y, z, room = _getters((left, right, written, scratch), problem)

    def whole(slots: Slots) -> None:
        products = torch.mul(x(slots), y(slots), out=room(slots))
        torch.sum(products, axes, True, dtype=dtype, out=z(slots))

    def by_blocks(slots: Slots) -> None:
        buffer, blocks = room(slots), [get(slots).split(rows, axis) for get in (x, y, z)]
        for first, second, total in zip(*blocks, strict=True):
            products = torch.mul(first, second, out=buffer.narrow(axis, 0, first.size(axis)))
            torch.sum(products, axes, True, dtype=dtype, out=total)

    return whole if rows == left.shape[axis] else by_blocks


def _matmul(operation: Matmul, problem: Problem) -> Call:
    left, right, target, looped, terms = operation
    is_batched = len(target.shape) == 3
    product = torch.bmm if is_batched else torch.mm
    if not (looped or terms):
        x, y, z = _getters((left, right, target), problem)
        return lambda slots: product(x(slots), y(slots), out=z(slots))
    accumulate = Tensor.baddbmm_ if is_batched else Tensor.addmm_

    def call(slots: Slots) -> None:
        x, y, z = [slots[window.slot] for window in (left, right, target)]
        x_at, y_at, z_at = [
            slots[w.slot].storage_offset() + w.offset for w in (left, right, target)
        ]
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


def _torch_einsum(path: Path, problem: Problem) -> Getter:
    run = along(problem.equation, [operand.shape for operand in problem.operands], path)
    if (dtype := problem.dtype) is None or all(x.dtype == dtype for x in problem.operands):
        return run
    return lambda operands: run([x.to(dtype) for x in operands])


def _torch_einsum_and_copy(operation: TorchEinsum, problem: Problem) -> Call:
    contract, count = _torch_einsum(operation.path, problem), len(problem.operands)
    return lambda slots: copy_into(slots[count], contract(slots[:count]))


_BINDERS: dict[type, Callable[[Any, Problem], Call]] = {
    Copy: _copy,
    Sum: _sum,
    Multiply: _multiply,
    MultiplySum: _multiply_sum,
    Matmul: _matmul,
    Launch: launches.single,
    Pieces: launches.in_pieces,
    TorchEinsum: _torch_einsum_and_copy,
}
