"""A chain of elementwise steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.layers.convolution import ACTIVATIONS, Activation
from autolayout.layers.half_range import to_half_range
from autolayout.program.builder import Builder
from autolayout.program.call import named
from autolayout.program.windows import Window
from autolayout.support.strides import Order

MAX_INPUTS, MAX_STEPS = 6, 24
BINARY = ("add", "sub", "mul", "div")
WAVES = ("sin", "cos")
UNARY = ("exp", "tanh", "abs", *WAVES)
HALF_RANGE = "half_range"  # See the module of that name.


class Step(NamedTuple):
    """It reads registers: input i is i, and the result of step s is MAX_INPUTS + s."""

    name: str
    a: int = 0
    b: int = 0
    low: float = 0.0  # As in `Activation`, or the number.
    high: float = 0.0


class Chain(NamedTuple):
    steps: tuple[Step, ...]
    inputs: list[Window]  # Each has the result's shape, and is in float32.
    order: Order  # Of the result.

    def by_torch(self, builder: Builder) -> Window:
        out = builder.new(self.inputs[0].shape, self.inputs[0].dtype, self.order)
        builder.write(named(_step_by_step, self.steps), out, *self.inputs)
        return out


def _step_by_step(steps: Sequence[Step], out: Tensor, *inputs: Tensor) -> None:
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
        elif name == HALF_RANGE:
            to_half_range(target.copy_(registers[a]))
        else:
            operands = [registers[a], registers[b]] if name in BINARY else [registers[a]]
            getattr(torch, name)(*operands, out=target)
        registers.append(target)
