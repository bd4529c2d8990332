"""An elementwise operator on integers and booleans, by `integers.h`."""

import math
from typing import Any, NamedTuple

import torch

from autolayout.layers.integers import OPERATORS, Integers
from autolayout.program.builder import Builder
from autolayout.program.program import Role
from autolayout.program.windows import Window, merged
from autolayout.support.strides import order_of
from autolayout.targets.cpu.routines.routine import Quadruple, Source, launch, routine, threads_for

_KINDS = torch.bool, torch.int64, torch.float32, "choice"  # As in the header.


class _Parameters(NamedTuple):
    sizes: Quadruple
    first: Quadruple  # Strides, as are the next two.
    second: Quadruple
    table: Quadruple
    kinds: Quadruple  # Of those three, and of the result.
    name: int
    number: int
    step: int
    floats: tuple[float, float]
    limits: tuple[int, int]
    steps: tuple[int, int]


SOURCE = Source("integers", _Parameters, 4)


def _windows(layer: Integers) -> list[Window]:
    return [x or layer.out for x in (layer.first, layer.second, layer.table)]


def _dims(layer: Integers) -> list[tuple[int, ...]]:
    return merged(_windows(layer), order_of(*layer.out[3:]))


def suits(layer: Integers) -> bool:
    return len(layer.out.shape) <= 4 or len(_dims(layer)) <= 4


def emit(builder: Builder, layer: Integers) -> Window:
    dims, out = _dims(layer), builder.buffer(Role.TEMPORARY, layer.out)
    kinds = *(x.dtype for x in _windows(layer)), "choice" if layer.floats else out.dtype
    values: Any = (
        *zip(*[(1, 0, 0, 0)] * (4 - len(dims)), *dims, strict=True),
        tuple(map(_KINDS.index, kinds)),
        *(OPERATORS.index(layer.name), layer.number, layer.step, layer.floats or (0.0, 0.0)),
        *zip(*(*layer.axes, (1, 0), (1, 0))[:2], strict=True),
    )
    kernel, threads = routine(SOURCE, torch.float32), threads_for(math.prod(out.shape))
    windows = layer.first, layer.second, layer.table, out
    launch(builder, kernel, threads, _Parameters(*values), *windows)
    return out
