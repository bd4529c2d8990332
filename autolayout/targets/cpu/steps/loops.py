"""A compiled loop nest over the inputs as they lie: for short sums, dots, and thin products.

Take `bij,bj->bi` on row-major float32 operands, with b = 1000, i = 16 and j = 3, and the variant
`vector="i", width=8, tile={"i": 2}`. `_arrange` orders the loops as the largest input lies, with
the summed ones last, and `_axes` adds the tile:

    axis  size  strides (left, right, out)  registers x lanes
    b     1000  48, 3, 16                   1 x 1
    i     16     3, 0,  1                   2 x 8
    j     3      1, 1,  0                   1 x 1      out's stride 0 means summed

So for each b, the kernel keeps 16 outputs in two registers, and adds three terms to each: a gather
from the left input times a broadcast from the right one. With `pack=1` the left input is first
copied with i innermost, and the gather becomes a load. `_specialised` compiles in the sizes up to
16, here of i and j, while b's size is a parameter. The `general` twin of the variant has all
sizes as parameters, and a tile that fits the smallest of their buckets. A sum longer than `terms`
is cut into partial sums, each with an output of its own, which a `Sum` then adds up.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.builder import SPARE_LABEL, Step, StepBuilder, View
from autolayout.layers.steps.pairs import following, two_inputs
from autolayout.layers.steps.reduce import summed
from autolayout.layers.steps.variant import Variant
from autolayout.program.operations import Launch
from autolayout.targets.cpu.steps import launch
from autolayout.targets.cpu.steps.loops_cost import (
    LoopParameters,
    best_tile,
    cycles,
    nest_seconds,
)
from autolayout.targets.cpu.steps.loops_source import RUNTIME, Axis, LoopKernel
from autolayout.targets.cpu.steps.nests import MAX_TERMS, RUN_TERMS, Nest, cut_sum

_MAX_FIXED_SIZE = 16
_LONG_SUM = 32
_MAX_POINTS = 48
_STREAMS = 16  # Rows far apart that the prefetcher can follow at once.
_PACK_FROM_REUSE = 4
_PREFETCH_FROM_BYTES = 4 << 20
_AHEAD_BYTES, _FARTHEST_BYTES = 4096, 128 << 10
_PRESUM_FROM_GAIN = 16


def variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    if not launch.can_compile(builder):
        return
    labels = following(builder, step.inputs)
    if not labels or (len(step.inputs) == 1 and len(labels) == len(step.output)):
        return
    views = [*step.inputs, *filter(None, [step.target])]
    vectors = [view.innermost() for view in views] + [max(labels, key=builder.sizes.__getitem__)]
    seen = []
    for vector in dict.fromkeys([*vectors, ""]):
        for untiled in _untiled(builder, step, vector, builder.count(labels)):
            variant = with_best_tile(builder, step, untiled)
            if variant not in seen:
                seen.append(variant)
                yield variant


def _untiled(builder: StepBuilder, step: Step, vector: str, volume: int) -> Iterator[Variant]:
    short = vector in step.output and builder.sizes[vector] < launch.widest(builder.dtype)

    def is_packed(view: View) -> bool:
        stride, reuse = view.strides.get(vector, 0), volume // builder.count(view.strides)
        # Once packed, a label that is shorter than a register may merge with its neighbours.
        return (stride > 1 and reuse >= _PACK_FROM_REUSE) or (stride == 1 and short and reuse > 256)

    pack = sum(1 << i for i, view in enumerate(step.inputs) if is_packed(view))
    variant = Variant("loops", pack, vector=vector)
    yield variant
    outputs = builder.count(step.output)
    if len(step.output) > 1 and 4 * outputs > max(builder.count(v.strides) for v in step.inputs):
        yield replace(variant, swap=True)
    terms = volume // outputs
    if terms >= 8 * _STREAMS and vector in step.output:
        yield from (replace(variant, terms=n * _STREAMS) for n in (1, 4))
    elif terms >= 1024 and outputs < 1024:
        yield replace(variant, terms=min(terms // (4 * builder.rates.threads), 2048))


def with_best_tile(builder: StepBuilder, step: Step, variant: Variant) -> Variant:
    nest = _arrange(builder.fork(), step, variant)
    widest = launch.widest(builder.dtype)
    options = [
        best_tile(_axes(builder, nest, replace(variant, width=width)), builder.dtype)
        for width in (widest, max(widest // 2, 1))
    ]
    axes = min(options, key=lambda axes: cycles(axes, builder.dtype))
    width = max((axis.width for axis in axes), default=1)
    # Around a long sum, constant sizes gain nothing, and other specs could not share the kernel.
    sums = [axis.size for axis in axes if not axis.strides[-1]]
    largest_fixed = 2 if sums and sums[-1] >= _LONG_SUM else _MAX_FIXED_SIZE
    return replace(
        variant,
        vector=variant.vector if width > 1 else "",
        width=width,
        tile={d.label: a.tile for d, a in zip(nest.dims, axes, strict=True) if a.tile > 1},
        fixed={dim.label: dim.size for dim in nest.dims if dim.size <= largest_fixed},
    )


def emit(builder: StepBuilder, step: Step, variant: Variant) -> View:
    counts = variant.tile.values()
    if (
        not launch.can_compile(builder)
        or variant.width not in (1, 2, 4, 8, 16)
        or min(counts, default=1) < 1
        or math.prod(counts) > _MAX_POINTS
    ):
        raise UnfitPlanError("there is no such kernel")
    nest = _arrange(builder, step, variant)
    axes = _axes(builder, nest, variant)
    dtypes = tuple([view.dtype for view in nest.views])
    computing, moving = nest_seconds(axes, dtypes, builder.rates)
    threads = launch.threads_for(builder, computing + moving * builder.rates.threads)
    streamed, ahead = _prefetching(builder, nest, axes) if variant.prefetch else (-1, 0)
    known = _specialised(nest, axes, variant)
    kernel = LoopKernel(known, dtypes, nest.parts_axis, streamed, _run(builder, nest))
    parameters = LoopParameters(threads, nest.cut_size, tuple(axes), ahead)
    builder.emit(Launch(tuple(map(View.window, nest.views)), kernel, parameters))
    return summed(builder, nest.views[-1], step.output, None if variant.buffered else step.target)


def _run(builder: StepBuilder, nest: Nest) -> int:
    """After how many terms a register's sum goes to the cascade. Short and exact sums need none."""
    run = RUN_TERMS[len(nest.views) - 1]
    sums = [dim for dim in nest.dims if not dim.strides[-1]]
    terms = math.prod([builder.usual_count(dim.labels) if dim.labels else dim.size for dim in sums])
    is_exact = not (builder.dtype.is_floating_point or builder.dtype.is_complex)
    return 0 if is_exact or terms <= 2 * run else run


def _prefetching(builder: StepBuilder, nest: Nest, axes: list[Axis]) -> tuple[int, int]:
    """The input that comes from memory, or -1; and how far ahead a later tile reads it."""
    *inputs, _ = nest.views
    t = max(range(len(inputs)), key=lambda i: builder.usual_count(inputs[i].strides))
    itemsize = inputs[t].dtype.itemsize
    if builder.usual_count(inputs[t].strides) * itemsize < _PREFETCH_FROM_BYTES:
        return -1, 0
    steps = [a.strides[t] * a.tile * a.width for a in axes if a.strides[t] and a.strides[-1]]
    step = steps[-1] if steps and steps[-1] * itemsize <= _FARTHEST_BYTES else 1
    return t, -(-_AHEAD_BYTES // (step * itemsize)) * step


def _arrange(builder: StepBuilder, step: Step, variant: Variant) -> Nest:
    """Pack the inputs, place the output, and order and merge the loops."""

    def vector_last(order: list[str]) -> list[str]:
        return sorted(order, key=variant.vector.__eq__)

    def packed(view: View) -> View:
        order = view.order(view.strides)
        if step.target is not None and variant.vector in step.output:
            # Labels that only this input gives the output then merge into longer vectors.
            others = [x.strides for x in step.inputs if x is not view]
            own = [x for x in order if x in step.output and not any(x in o for o in others)]
            order = [label for label in order if label not in own] + step.target.order(own)
        return launch.copy(builder, view, builder.new(vector_last(order)))

    if _repeats_sums(builder, step):
        step = replace(step, inputs=two_inputs(builder, step))
    inputs = [
        packed(view) if variant.pack >> i & 1 else launch.readable(builder, view)
        for i, view in enumerate(step.inputs)
    ]
    order = _loop_order(builder, inputs)
    kept = [label for label in order if label in step.output]
    sums = builder.dims(vector_last([x for x in order if x not in step.output]), inputs)
    sums = [dim._replace(strides=(*dim.strides, 0)) for dim in sums]
    terms = min(variant.terms, MAX_TERMS) if variant.terms > 1 else MAX_TERMS
    if math.prod([builder.usual_count(dim.labels) for dim in sums]) > terms:
        return cut_sum(builder, inputs, vector_last(kept), sums, terms)
    out = (None if variant.buffered else step.target) or builder.new(vector_last(kept))
    views = [*inputs, out]
    output_leads = builder.usual_count(kept) > max(builder.usual_count(x.strides) for x in inputs)
    if output_leads != variant.swap:
        kept = out.order(kept)
    return Nest(views, builder.dims(kept, views) + sums)


def _repeats_sums(builder: StepBuilder, step: Step) -> bool:
    """Whether summing the labels that only one input has, beforehand, spares most of the work."""
    if len(step.inputs) != 2:
        return False
    first, second = [view.strides.keys() for view in step.inputs]
    apart = sum(map(builder.usual_count, (first, second, step.output | (first & second))))
    return builder.usual_count(first | second) > _PRESUM_FROM_GAIN * apart


def _loop_order(builder: StepBuilder, inputs: list[View]) -> list[str]:
    """The largest input is read once, in its own order; the others' labels loop inside."""
    order: list[str] = []
    for view in sorted(inputs, key=lambda view: -builder.usual_count(view.strides)):
        order += view.order(view.strides.keys() - order)
    return order


def _axes(builder: StepBuilder, nest: Nest, variant: Variant) -> list[Axis]:
    """The variant's tile, cut down to what fits these sizes."""
    axes = []
    for dim in nest.dims:
        is_kept = dim.strides[-1] != 0
        room, width, tile = builder.room(dim, variant.general), 1, 1
        if dim.label == variant.vector != SPARE_LABEL and (is_kept or dim is nest.dims[-1]):
            width = min(variant.width, 1 << room.bit_length() - 1)
        if (is_kept or width > 1) and dim.label != SPARE_LABEL:
            tile = min(variant.tile.get(dim.label, 1), room // width)
        axes.append(Axis(dim.size, dim.strides, tile, width))
    return axes


def _specialised(nest: Nest, axes: list[Axis], variant: Variant) -> tuple[Axis, ...]:
    """Compile in only the small sizes that the plan was tuned for, and the strides they imply."""
    fixed = [variant.fixed.get(dim.label) == dim.size <= _MAX_FIXED_SIZE for dim in nest.dims]
    if variant.general:  # Only a size of 2 is alone in its bucket.
        fixed = [
            f and dim.size == 2 ** len(dim.labels) for f, dim in zip(fixed, nest.dims, strict=True)
        ]
    known = []
    for t in range(len(nest.views)):
        strides, dense = [0, 1], 1
        for stride, size, is_fixed in sorted(
            [(axis.strides[t], axis.size, f) for axis, f in zip(axes, fixed, strict=True)]
        ):
            if stride == dense and is_fixed:
                dense *= size
                strides.append(dense)
        known.append(strides)
    return tuple(
        Axis(
            size if is_fixed else RUNTIME,
            tuple([s if s in ok else RUNTIME for s, ok in zip(strides, known, strict=True)]),
            tile,
            width,
        )
        for (size, strides, tile, width), is_fixed in zip(axes, fixed, strict=True)
    )
