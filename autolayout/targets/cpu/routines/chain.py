"""A chain of elementwise steps in float32: by `chain.h`, or step by step by torch."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.layers.convolution import ACTIVATIONS, Activation
from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.program.windows import broadcast
from autolayout.support.strides import Order
from autolayout.targets.cpu.routines.copy import laid_out
from autolayout.targets.cpu.routines.routine import Quadruple, Source, routine, threads_for

MAX_INPUTS, MAX_STEPS = 6, 24  # As in the header, and so are the codes.
BINARY = ("add", "sub", "mul", "div")
UNARY = ("exp", "tanh", "abs")
_CODES = {
    **{name: code for code, name in enumerate(ACTIVATIONS)},
    **{name: code for code, name in enumerate(("number", *BINARY, *UNARY), 16)},
}


class Step(NamedTuple):
    """It reads registers: input i is i, and the result of step s is MAX_INPUTS + s."""

    name: str
    a: int = 0
    b: int = 0
    low: float = 0.0  # As in `Activation`, or the number.
    high: float = 0.0


def _array(kind: type, length: int) -> Any:
    return tuple.__class_getitem__((kind,) * length)


class _Parameters(NamedTuple):
    sizes: Quadruple
    strides: _array(int, 4 * MAX_INPUTS)  # type: ignore[valid-type]
    dense: int  # A bit for each input that lies as the result does.
    steps: int
    code: _array(int, 3 * MAX_STEPS)  # type: ignore[valid-type]
    numbers: _array(float, 2 * MAX_STEPS)  # type: ignore[valid-type]


SOURCE = Source("chain", _Parameters, MAX_INPUTS + 1, ("floats", "activations"))


def emit(
    schedule: Schedule,
    steps: Sequence[Step],
    inputs: Sequence[Window],
    shape: Sequence[int],
    order: Order,
) -> Window:
    out, inputs = schedule.new(shape, order), [broadcast(x, shape) for x in inputs]
    if not schedule.compiles:
        schedule.write(functools.partial(_by_torch, steps), out, *inputs)
        return out
    if len(dims := _merged([out, *inputs], order)) > 4:
        inputs = [laid_out(schedule, x, order) for x in inputs]
        dims = _merged([out, *inputs], order)
    sizes, own, *theirs = zip(*[(1, 0, *[0] * len(inputs))] * (4 - len(dims)), *dims, strict=True)
    parameters = _Parameters(
        sizes,
        _filled([step for strides in theirs for step in strides], 4 * MAX_INPUTS),
        sum(1 << at for at, strides in enumerate(theirs) if strides == own),
        len(steps),
        _filled([x for step in steps for x in (_CODES[step.name], step.a, step.b)], 3 * MAX_STEPS),
        _filled([x for step in steps for x in step[3:]], 2 * MAX_STEPS),
    )
    threads = threads_for(math.prod(shape) * (len(steps) + len(inputs)) / 4)
    absent = [None] * (MAX_INPUTS - len(inputs))
    schedule.launch(routine(SOURCE), threads, parameters, *inputs, *absent, out)
    return out


def _filled(values: list[Any], length: int) -> tuple[Any, ...]:
    return *values, *[0] * (length - len(values))


def _merged(windows: Sequence[Window], order: Order) -> list[tuple[int, ...]]:
    """The size and all strides of each dimension, with neighbours joined where all allow it."""
    dims: list[tuple[int, ...]] = []
    for dim in order:
        size, strides = windows[0].shape[dim], tuple([x.strides[dim] for x in windows])
        if dims and size > 1 and dims[-1][1:] == tuple([step * size for step in strides]):
            size *= dims.pop()[0]
        dims += [(size, *strides)] * (size > 1)
    return dims


def _by_torch(steps: Sequence[Step], out: Tensor, *inputs: Tensor) -> None:
    """A result that no later step reads makes room for the next."""
    registers: list[Any] = [*inputs, *[None] * (MAX_INPUTS - len(inputs))]
    free = [out]
    for at, (name, a, b, low, high) in enumerate(steps):
        if name == "number":
            registers.append(torch.tensor(low, dtype=out.dtype, device=out.device))
            continue
        needed = {register for step in steps[at + 1 :] for register in step[1:3]}
        free += [
            registers[r]
            for r in {a, b} - needed
            if r >= MAX_INPUTS and steps[r - MAX_INPUTS].name != "number"
        ]
        target = out if at == len(steps) - 1 else free.pop() if free else torch.empty_like(out)
        if name in ACTIVATIONS:
            Activation(name, low, high).apply(target.copy_(registers[a]))
        else:
            operands = [registers[a], registers[b]] if name in BINARY else [registers[a]]
            getattr(torch, name)(*operands, out=target)
        registers.append(target)
