"""Adds to a program the floats that each call gives anew."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.graph.nodes import Node
from autolayout.graph.runtime.builder import GraphBuilder
from autolayout.hardware.devices import CPU
from autolayout.program.call import named
from autolayout.program.windows import Window
from autolayout.support.interrupts import own


def emit(builder: GraphBuilder, node: Node) -> Window:
    op, like = node.op, builder.captured(node.form)
    names = ", ".join(name for name, _ in op.places)
    call = named(_as_tensor, f"lambda {names}: {op.text}", op.largest, like.dtype)
    made = builder.call(call, [builder.whole(at) for _, at in op.places], like)
    builder.scalars.add(made.slot)
    return made


@functools.lru_cache(maxsize=4096)
def _function(source: str) -> Callable[..., Any]:
    return eval(source, {"math": math, "torch": torch})


def _as_tensor(source: str, largest: float, dtype: torch.dtype, *given: float) -> Tensor:
    """An error must come after the plain call's earlier effects, so it is left to that."""
    try:
        value = _function(source)(*given)
    except own(ArithmeticError, ValueError, TypeError):
        value = None
    if type(value) not in (float, int) or largest < abs(value) < math.inf:
        raise DeclinedError("a number is out of range")
    return torch.scalar_tensor(value, dtype=dtype, device=CPU)
