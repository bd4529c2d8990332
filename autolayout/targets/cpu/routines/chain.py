"""A chain of elementwise steps in float32, by `chain.h`."""

import math
from typing import Any, NamedTuple

from autolayout.layers.chain import BINARY, HALF_RANGE, MAX_INPUTS, MAX_STEPS, UNARY, Chain
from autolayout.layers.convolution import ACTIVATIONS
from autolayout.program.builder import Builder
from autolayout.program.windows import Window, merged
from autolayout.targets.cpu.routines.routine import Quadruple, Source, launch, routine, threads_for

# As in the header, and so are the limits of a chain.
_CODES = {
    **{name: code for code, name in enumerate(ACTIVATIONS)},
    **{name: code for code, name in enumerate(("number", *BINARY, *UNARY, HALF_RANGE), 16)},
}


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


def emit(builder: Builder, layer: Chain) -> Window:
    steps, inputs, order = layer
    out = builder.new(inputs[0].shape, inputs[0].dtype, order)
    if len(dims := merged([out, *inputs], order)) > 4:
        inputs = [builder.laid_out(x, order) for x in inputs]
        dims = merged([out, *inputs], order)
    sizes, own, *theirs = zip(*[(1, 0, *[0] * len(inputs))] * (4 - len(dims)), *dims, strict=True)
    parameters = _Parameters(
        sizes,
        _filled([step for strides in theirs for step in strides], 4 * MAX_INPUTS),
        sum(1 << at for at, strides in enumerate(theirs) if strides == own),
        len(steps),
        _filled([x for step in steps for x in (_CODES[step.name], step.a, step.b)], 3 * MAX_STEPS),
        _filled([x for step in steps for x in step[3:]], 2 * MAX_STEPS),
    )
    threads = threads_for(math.prod(out.shape) * (len(steps) + len(inputs)) / 4)
    absent = [None] * (MAX_INPUTS - len(inputs))
    launch(builder, routine(SOURCE, out.dtype), threads, parameters, *inputs, *absent, out)
    return out


def _filled(values: list[Any], length: int) -> tuple[Any, ...]:
    return *values, *[0] * (length - len(values))
