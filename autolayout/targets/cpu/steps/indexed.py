"""A compiled step whose loops are tables: for networks, with their many steps and short labels.

A few kernels serve every rank and size, and a launch costs nanoseconds. The output's labels lie
in the order in which later steps sum them, the last one innermost. So where all sizes are 2, as in
a circuit, the labels that a step sums are outermost in its inputs, and the three or four labels
in a register of the output are among the innermost of each input: a load and a permutation.

In a variant, `swap` orders the output as the largest input instead, and `pack` first copies an
input into the output's order. Its `tile` counts "rows" or "batch", and "columns".
"""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.builder import SPARE_LABEL, Step, StepBuilder, View
from autolayout.layers.steps.pairs import following
from autolayout.layers.steps.variant import SCALAR, Variant
from autolayout.program.operations import Copy, Dim, Launch, Operation, Sum
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.cpu.steps import launch
from autolayout.targets.cpu.steps.indexed_loops import Product, arranged, shapes
from autolayout.targets.cpu.steps.indexed_source import Tile
from autolayout.targets.cpu.steps.nests import MAX_TERMS, Nest, cut_sum

TINY_PRODUCTS = 512  # A step with no more takes the variant `SCALAR`.

_PACK_FROM_REUSE = 6
_NEAR_BYTES = 20 << 10
_INPUTS_PER_PARTIAL_SUM = 10


def variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    volume = builder.count(set().union(*[view.strides for view in step.inputs]))
    if not launch.can_compile(builder):
        return
    if volume <= TINY_PRODUCTS:
        yield SCALAR
        return
    seen = []
    for variant in (SCALAR, replace(SCALAR, swap=True, buffered=step.target is not None)):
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
        for terms in _lengths_of_sums(builder, step, volume):
            for bits in dict.fromkeys((0, pack & 1, pack & 2, pack)):
                with contextlib.suppress(UnfitPlanError):
                    yield with_best_tile(builder, step, replace(variant, pack=bits, terms=terms))


def _lengths_of_sums(builder: StepBuilder, step: Step, volume: int) -> list[int]:
    """A long sum is cut where its part of the inputs fills the nearest cache."""
    outputs = builder.count(step.output)
    terms, inputs = volume // outputs, sum(builder.count(view.strides) for view in step.inputs)
    batch = builder.count(step.output.intersection(*[view.strides for view in step.inputs]))
    cached = _NEAR_BYTES * terms * batch // (inputs * builder.dtype.itemsize)
    part = min(max(cached, _INPUTS_PER_PARTIAL_SUM * outputs * terms // inputs, 32), MAX_TERMS)
    return [part] if terms >= 8 * part else [0, part] if terms >= 2 * part else [0]


def with_best_tile(builder: StepBuilder, step: Step, variant: Variant) -> Variant:
    fork = builder.fork()
    options = shapes(_product(_arrange(fork, step, variant)), builder)
    _, kernel, is_mirrored = min(options, key=lambda x: x[0] + builder.price_of(x[1]))
    rows, columns, is_batched = kernel.tile
    counts = {"batch" if is_batched else "rows": rows, "columns": columns}
    return replace(variant, width=kernel.width, tile=counts, mirror=is_mirrored)


def emit(builder: StepBuilder, step: Step, variant: Variant) -> View:
    if not launch.can_compile(builder) or len(step.inputs) > 2:
        raise UnfitPlanError("there is no such kernel")
    nest, counts = _arrange(builder, step, variant), variant.tile
    product, out = _product(nest), nest.views[-1]
    rows = counts.get("batch", counts.get("rows", 1))
    tile = Tile(rows, counts.get("columns", 1), "batch" in counts)
    product = product.mirrored() if variant.mirror and product.has_two_inputs else product
    width = variant.width
    if variant.general:
        width = min(width, _widest_in_bucket(builder, product))
    builder.emit(arranged(product, width, tile, builder))
    if SPARE_LABEL not in out.strides and step.target in (None, out):
        return out
    return _moved(builder, variant.general, out, step.target or builder.new(out.order(step.output)))


def as_launch(builder: StepBuilder, operation: Operation) -> Launch:
    """A kernel in place of torch's copy or sum. Raises `UnfitPlanError` for anything else."""
    if type(operation) is Launch:
        return operation
    if isinstance(operation, Copy | Sum):
        source, target = operation.windows
        is_readable = (
            source.dtype in (builder.dtype, *HALF_DTYPES) and source.slot not in builder.lazy
        )
        if is_readable and target.dtype == builder.dtype and launch.can_compile(builder):
            triples = zip(source.shape, source.strides, target.strides, strict=True)
            dims = [Dim("", size, (a, 0, c)) for size, a, c in triples if size > 1]
            return _best(builder, Product(dims, (source, source, target), False), False)
    raise UnfitPlanError("a step needs an operator of torch's")


def _output_order(builder: StepBuilder, step: Step, variant: Variant) -> list[str]:
    if step.target is not None and not variant.buffered:
        return step.target.order(step.output)
    if variant.swap:
        return [label for label in following(builder, step.inputs) if label in step.output]
    return builder.by_lifetime(step.output)


def _arrange(builder: StepBuilder, step: Step, variant: Variant) -> Nest:
    """Pack the inputs, place the output, and cut a long sum."""
    order, inputs = _output_order(builder, step, variant), []
    volume = builder.usual_count(set().union(*[view.strides for view in step.inputs]))
    for i, view in enumerate(step.inputs):
        others = [x.strides for j, x in enumerate(step.inputs) if j != i]
        needed = view.strides.keys() & step.output.union(*others)
        sums_first = others and volume > TINY_PRODUCTS and len(needed) < len(view.strides)
        view = launch.readable(builder, view)
        if variant.pack >> i & 1 or sums_first:
            summed = builder.by_lifetime(needed - step.output)
            packed = builder.new(summed + [x for x in order if x in needed])
            view = _moved(builder, variant.general, view, packed)
        inputs.append(view)
    sums = _sums(builder, inputs, step.output)
    if 1 < variant.terms < math.prod([builder.usual_count(dim.labels) for dim in sums]):
        return cut_sum(builder, inputs, order, sums, variant.terms)
    views = [*inputs, (None if variant.buffered else step.target) or builder.new(order)]
    return Nest(views, builder.dims(order, views) + sums)


def _sums(builder: StepBuilder, inputs: Sequence[View], kept: Collection[str]) -> list[Dim]:
    summed = [label for label in following(builder, inputs) if label not in kept]
    return [dim._replace(strides=(*dim.strides, 0)) for dim in builder.dims(summed, inputs)]


def _product(nest: Nest) -> Product:
    *inputs, out = nest.views
    windows = tuple([view.window() for view in (inputs[0], inputs[-1], out)])
    dims, has_two = list(nest.dims), len(inputs) == 2
    if not has_two:
        dims = [dim._replace(strides=(dim.strides[0], 0, dim.strides[1])) for dim in dims]
    if nest.parts_axis < 0:
        return Product(dims, windows, has_two)
    parts, first = dims.pop(nest.parts_axis), next(dim for dim in dims if not dim.strides[-1])
    return Product(dims, windows, has_two, parts, parts.size * first.size - nest.cut_size)


def _moved(builder: StepBuilder, is_general: bool, source: View, target: View) -> View:
    """Copy `source` into `target`, summed over the labels that it lacks."""
    views = [source, target]
    dims = builder.dims(target.order(target.strides), views)
    product = _product(Nest(views, dims + _sums(builder, [source], target.strides)))
    builder.emit(_best(builder, product, is_general))
    builder.copied_bytes += builder.count(target.strides) * target.dtype.itemsize
    return target


def _best(builder: StepBuilder, product: Product, is_general: bool) -> Launch:
    """For one input."""
    if is_general:
        width = min(_widest_in_bucket(builder, product), launch.widest(builder.dtype))
        return arranged(product, width, Tile(4, 1), builder)
    if math.prod([dim.size for dim in product.dims]) <= TINY_PRODUCTS:
        return arranged(product, 1, Tile(), builder)
    _, kernel, _ = min(shapes(product, builder))
    return arranged(product, kernel.width, kernel.tile, builder)


def _widest_in_bucket(builder: StepBuilder, product: Product) -> int:
    """The lanes that every size of the bucket fills in the same way."""
    count = 1
    for dim in sorted(product.dims, key=lambda dim: dim.strides[-1]):
        if dim.strides[-1] == count:
            count *= builder.room(dim, True)
            if any(builder.usual_count(label) > 2 for label in dim.labels):
                break
    return 1 << count.bit_length() - 1
