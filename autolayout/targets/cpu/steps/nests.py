"""The loops of a step, with a long sum cut into partial sums."""

import math
from dataclasses import dataclass

from autolayout.layers.steps.builder import SPARE_LABEL, StepBuilder, View
from autolayout.program.operations import Dim
from autolayout.targets.cpu.steps import launch

MAX_TERMS = 1 << 14  # A longer sum would overfill the cascade of `cascade.h`.
# By the number of inputs: the terms of a run, which a kernel sums in a register. Torch sums one
# input in a cascade too, but products in BLAS, whose runs are longer than these. As in indexed.h.
RUN_TERMS = {1: 16, 2: 128}


@dataclass(frozen=True, slots=True)
class Nest:
    views: list[View]  # The inputs, then the output or its partial sums.
    dims: list[Dim]  # Outermost first; the summed ones come last.
    parts_axis: int = -1  # This one counts blocks of the first summed one,
    cut_size: int = 0  # whose whole length is this.


def cut_sum(
    builder: StepBuilder, inputs: list[View], kept: list[str], sums: list[Dim], terms: int
) -> Nest:
    """Keep the innermost `terms` terms in the sum, and give the rest outputs of their own."""
    outer = list(sums)
    inner: list[Dim] = []
    while (size := builder.usual_count(outer[-1].labels)) <= terms:
        terms //= size
        inner.insert(0, outer.pop())
    cut = outer.pop()
    blocks = -(-cut.size // terms)
    outer.append(Dim(SPARE_LABEL, blocks, tuple(stride * terms for stride in cut.strides)))
    out = launch.partial_sums(builder, kept, math.prod([dim.size for dim in outer]))
    stride = out.strides[SPARE_LABEL]
    parts: list[Dim] = []
    for dim in reversed(outer):
        parts.insert(0, Dim(SPARE_LABEL, dim.size, (*dim.strides[:-1], stride)))
        stride *= dim.size
    views = [*inputs, out]
    dims = parts + builder.dims(kept, views) + [Dim(cut.label, terms, cut.strides), *inner]
    return Nest(views, dims, len(parts) - 1, cut.size)
