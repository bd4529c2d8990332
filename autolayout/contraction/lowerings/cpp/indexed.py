"""A compiled step whose loops are tables: for networks, with their many steps and short labels.

A few kernels serve every rank and size, and a launch costs nanoseconds. The output's labels lie
in the order in which later steps sum them, the last one innermost. So where all sizes are 2, as in
a circuit, the labels that a step sums are outermost in its inputs, and the three or four labels
in a register of the output are among the innermost of each input: a load and a permutation.

In a variant, `swap` orders the output as the largest input instead, and `pack` first copies an
input into the output's order. Its `tile` counts "rows" or "batch", and "columns".
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autolayout.contraction.lowerings.builder import Builder, Step, View
from autolayout.contraction.lowerings.cpp import launch
from autolayout.contraction.lowerings.cpp.indexed_loops import (
    MAX_TERMS,
    OVERREAD_BYTES,
    Nest,
    arranged,
    shapes,
)
from autolayout.contraction.lowerings.cpp.indexed_source import Tile
from autolayout.contraction.lowerings.operations import Copy, Dim, Launch, Operation, Sum
from autolayout.contraction.lowerings.pairs import following
from autolayout.contraction.planning.problem import HALF_DTYPES, Problem
from autolayout.contraction.planning.recipe import Variant
from autolayout.errors import UnfitPlanError

SCALAR = Variant("indexed")  # One kernel for all the steps of up to so many products.
TINY_PRODUCTS = 512

_PACK_FROM_REUSE = 6
_PRESUM_FROM_GAIN = 2


def variants(builder: Builder, step: Step) -> Iterator[Variant]:
    labels = set().union(*[view.strides for view in step.inputs])
    volume = builder.count(labels)
    if not launch.can_compile(builder) or volume > MAX_TERMS * builder.count(step.output):
        return
    if volume <= TINY_PRODUCTS:
        yield SCALAR
        return
    seen = []
    for variant in (SCALAR, replace(SCALAR, swap=True)):
        variant = replace(variant, buffered=variant.swap and step.target is not None)
        order = _output_order(builder, step, variant)
        if order in seen:
            continue
        seen.append(order)
        pack = sum(
            1 << i
            for i, view in enumerate(step.inputs)
            if volume >= _PACK_FROM_REUSE * builder.count(view.strides)
            and any(label in view.strides for label in order[-4:])
        )
        for bits in dict.fromkeys((0, pack & 1, pack & 2, pack)):
            yield with_best_tile(builder, step, replace(variant, pack=bits))


def with_best_tile(builder: Builder, step: Step, variant: Variant) -> Variant:
    fork = builder.fork()
    nest = _nest(fork, _views(fork, step, variant))
    _, width, tile, is_mirrored = min(shapes(nest, builder.problem))
    counts = {"batch" if tile.is_batched else "rows": tile.rows, "columns": tile.columns}
    return replace(variant, width=width, tile=counts, mirror=is_mirrored)


def emit(builder: Builder, step: Step, variant: Variant) -> View:
    if not launch.can_compile(builder) or len(step.inputs) > 2:
        raise UnfitPlanError("there is no such kernel")
    *inputs, out = views = _views(builder, step, variant)
    nest, counts = _nest(builder, views), variant.tile
    tile = Tile(
        counts.get("batch", counts.get("rows", 1)), counts.get("columns", 1), "batch" in counts
    )
    nest = nest.mirrored() if variant.mirror and nest.has_two_inputs else nest
    _launch(builder, arranged(nest, variant.width, tile, builder.problem))
    builder.free(*inputs)
    return out if step.target in (None, out) else _moved(builder, out, step.target)


def as_launch(builder: Builder, operation: Operation) -> Launch:
    """A kernel in place of torch's copy or sum. Raises `UnfitPlanError` for anything else."""
    if type(operation) is Launch:
        return operation
    if isinstance(operation, Copy | Sum):
        source, target = operation[:2]
        is_lazy = any(x.lazy for x in builder.problem.operands[source.slot : source.slot + 1])
        is_readable = source.dtype in (builder.dtype, *HALF_DTYPES) and not is_lazy
        if is_readable and target.dtype == builder.dtype and launch.can_compile(builder):
            triples = zip(source.shape, source.strides, target.strides, strict=True)
            dims = [Dim("", size, (a, 0, c)) for size, a, c in triples if size > 1]
            builder.workspace_bytes += OVERREAD_BYTES
            return _best(Nest(dims, (source, source, target), False), builder.problem)
    raise UnfitPlanError("a step needs an operator of torch's")


def _output_order(builder: Builder, step: Step, variant: Variant) -> list[str]:
    if step.target is not None and not variant.buffered:
        return step.target.order(step.output)
    if variant.swap:
        return [label for label in following(builder, step.inputs) if label in step.output]
    return builder.by_lifetime(step.output)


def _views(builder: Builder, step: Step, variant: Variant) -> list[View]:
    """The inputs as the kernel reads them, and its output."""
    order, views = _output_order(builder, step, variant), []
    volume = builder.usual_count(set().union(*[view.strides for view in step.inputs]))
    for i, view in enumerate(step.inputs):
        others = [x.strides for j, x in enumerate(step.inputs) if j != i]
        needed = view.strides.keys() & step.output.union(*others)
        sums_first = builder.usual_count(view.strides.keys() - needed) >= _PRESUM_FROM_GAIN
        view = launch.readable(builder, view)
        if variant.pack >> i & 1 or (others and sums_first and volume > TINY_PRODUCTS):
            summed = builder.by_lifetime(needed - step.output)
            view = _moved(builder, view, builder.new(summed + [x for x in order if x in needed]))
        views.append(view)
    return [*views, (None if variant.buffered else step.target) or builder.new(order)]


def _nest(builder: Builder, views: Sequence[View]) -> Nest:
    *inputs, out = views
    summed = [label for label in following(builder, inputs) if label not in out.strides]
    windows = tuple([view.window() for view in (inputs[0], inputs[-1], out)])
    three = (*inputs, out) if len(inputs) == 2 else (inputs[0], replace(out, strides={}), out)
    dims = builder.dims(summed, three) + builder.dims(out.order(out.strides), three)
    return Nest(dims, windows, len(inputs) == 2)


def _moved(builder: Builder, source: View, target: View) -> View:
    """Copy `source` into `target`, summed over the labels that it lacks, and free it."""
    _launch(builder, _best(_nest(builder, (source, target)), builder.problem))
    builder.copied_bytes += builder.count(target.strides) * target.dtype.itemsize
    builder.free(source)
    return target


def _best(nest: Nest, problem: Problem) -> Launch:
    is_tiny = math.prod([dim.size for dim in nest.dims]) <= TINY_PRODUCTS
    _, width, tile, _ = (0, 1, Tile(), False) if is_tiny else min(shapes(nest, problem))
    return arranged(nest, width, tile, problem)


def _launch(builder: Builder, operation: Launch) -> None:
    builder.emit(operation)
    builder.keep_margin(OVERREAD_BYTES)
