"""Splits the sum of a nest into parts."""

from autolayout.layers.fused.nest import Address, Index, Nest, Term
from autolayout.program.builder import Builder
from autolayout.support.strides import dense_strides


def in_two_stages(builder: Builder, nest: Nest, parts: int) -> tuple[Nest, Nest]:
    """The first stores a result for each part, and the second reduces those.

    The first one's stores have one more step than it has loops: that from a part to the next.
    """
    kept = nest.sizes[: len(nest.sizes) - nest.summed]
    shape = len(nest.results), parts, *kept
    room = builder.new(shape, nest.dtype)
    each, part, *steps = dense_strides(shape, range(len(shape)))
    first, loads, second = [], [], []
    for at, (term, target) in enumerate(nest.results):
        written = Index(at * each, (*steps, *[0] * nest.summed, part))
        first.append((term, Address(room.slot, nest.dtype, written)))
        loads.append(
            Term("load", (), Address(room.slot, nest.dtype, Index(at * each, (*steps, part))))
        )
        index = Index(target.at.start, (*target.at.steps[: len(kept)], 0))
        second.append((at, target._replace(at=index)))
    last = Nest(nest.dtype, (*kept, parts), tuple(loads), tuple(second), 1, nest.reduction)
    return nest._replace(results=tuple(first)), last
