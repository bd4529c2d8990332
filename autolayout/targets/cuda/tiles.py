"""A batch of matrix products in Triton, which reads and writes any strides and needs no copy."""

import math
from collections.abc import Iterator, Sequence

import torch

from autolayout.engine.spec.context import float32_precision
from autolayout.errors import UnfitPlanError
from autolayout.layers.fused.nest import Address, Nest
from autolayout.layers.fused.sums import in_two_stages
from autolayout.layers.steps.builder import Step, StepBuilder, View
from autolayout.layers.steps.pairs import as_matrices, shared_sum, two_inputs
from autolayout.layers.steps.variant import Variant
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.cuda import nests
from autolayout.targets.cuda.launches import launch_of
from autolayout.targets.cuda.source import Axis, Source, Stage, load, power_above, store, type_of
from autolayout.targets.cuda.steps import DTYPES, product_of

NAME = "tiled"

_SMALLEST = 16  # Of a tile's sides, for `tl.dot`.
_LONGEST_PART, _SHORTEST_PART = 1 << 14, 256  # The terms of a part are added one after the other.
_EIGHT_WARPS_FROM = 16 << 10  # Bytes of a tile.
_FEWEST_TERMS, _FEWEST_RESULTS = 8, 32
# By the bytes of an element: the longest sides of tiles that need no more than the registers.
_SIDES = {2: (128, 64), 4: (64, 32), 8: (32,), 16: (16,)}


def variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    if builder.dtype not in DTYPES or builder.count(shared_sum(step)) < _FEWEST_TERMS:
        return
    first, second = (view.strides.keys() for view in step.inputs)
    if builder.count((first ^ second) & step.output) >= _FEWEST_RESULTS:
        yield from (Variant(NAME, width=side) for side in _sides(builder, step))


def _sides(builder: StepBuilder, step: Step) -> tuple[int, ...]:
    return _SIDES[_factor_dtype(builder, step).itemsize]


def _factor_dtype(builder: StepBuilder, step: Step) -> torch.dtype:
    dtypes = {view.dtype for view in step.inputs}
    return dtypes.pop() if len(dtypes) == 1 else builder.dtype


def emit(builder: StepBuilder, step: Step, variant: Variant) -> View:
    if builder.dtype not in DTYPES or not shared_sum(step):
        raise UnfitPlanError("there is no such kernel")
    step = Step(two_inputs(builder, step), step.output, step.target)
    side = min(_sides(builder, step), key=lambda x: abs(x - variant.width))
    left, right = step.inputs
    m = as_matrices(builder, step, variant, (left, right), builder.copy, 0)
    groups = m.batch, m.rows, m.columns, m.inner
    nest, usual, loops = product_of(builder, [m.left, m.right], m.out, groups)
    batch, rows, columns, terms = (math.prod([usual[x] for x in each]) for each in loops)
    dtype = _factor_dtype(builder, step)
    down, across = (min(max(power_above(x), _SMALLEST), side) for x in (rows, columns))
    tiles = batch * -(-rows // down) * -(-columns // across)
    parts = min(nests.FULL_BLOCKS // 2 // tiles, terms // _SHORTEST_PART)
    parts = max(parts, -(-terms // _LONGEST_PART))
    first, last = in_two_stages(builder.program, nest, parts) if parts > 1 else (nest, None)
    is_tf32 = dtype.to_real() == torch.float32 and float32_precision("cuda") == "tf32"
    source = Source(nest.sizes, aligns=not variant.general)
    widths = 1, down, across, 32 if dtype in HALF_DTYPES else _SMALLEST
    axes = [Axis(source, *pair) for pair in zip(loops, widths, strict=True)]
    stages = [_product(source, first, axes, parts, dtype, is_tf32)]
    if last is not None:
        kept = usual[: len(usual) - nest.summed]
        stages += nests.stages_of(builder.program, last, (*kept, parts))
    padded = math.prod([axis.blocks * axis.width for axis in axes])
    work = padded * (1 + 32 / down + 32 / across)
    builder.emit(launch_of(builder.program, nest, stages, work, is_tiled=True, is_tf32=is_tf32))
    return m.out


def _product(
    source: Source, nest: Nest, axes: Sequence[Axis], parts: int, dtype: torch.dtype, is_tf32: bool
) -> Stage:
    """The nest loads the parts of the left factor and then those of the right one."""
    (batch, rows, columns, inner), count = axes, len(nest.results)
    columns.enter_block()
    rows.enter_block()
    part = source.take(parts)
    batch.split("block")
    first, end = inner.share(part, parts)
    shifts = [batch.offsets(address) for address in nest.loads()]
    kind = type_of(nest.dtype)
    totals = [source.let(f"tl.zeros({[rows.width, columns.width]}, {kind})") for _ in range(count)]

    def factor(address: Address, shift: str, down: Axis, across: Axis) -> str:
        tile = f"{load(source, address, down, across, shift)}.to({type_of(dtype.to_real())})"
        name = source.let(f"tl.broadcast_to({tile}, {[down.width, across.width]})")
        return _in_tf32(source, name) if is_tf32 else name

    def add(total: str, x: str, y: str) -> None:
        options = f"input_precision={'tf32' if is_tf32 else 'ieee'!r}, out_dtype={kind}"
        source.line(f"{total} = tl.dot({x}, {y}, {total}, {options})")

    with source.loop("inner", first, end, inner.width):
        inner.enter("inner")
        given = list(zip(nest.loads(), shifts, strict=True))
        x = [factor(*each, rows, inner) for each in given[:count]]
        y = [factor(*each, inner, columns) for each in given[count:]]
        add(totals[0], x[0], y[0])
        if dtype.is_complex:
            add(totals[0], f"{x[1]} * -1.0", y[1])
            add(totals[1], x[0], y[1])
            add(totals[1], x[1], y[0])
    for total, address in zip(totals, nest.stores(), strict=True):
        shift = [f"{part} * {source.integer(address.at.steps[-1])}"] if parts > 1 else []
        shift += filter(None, [batch.offsets(address)])
        store(source, address, total, rows, columns, shift=" + ".join(shift))
    blocks = batch.size * parts * rows.blocks * columns.blocks
    is_large = rows.width * columns.width * dtype.itemsize * count >= _EIGHT_WARPS_FROM
    return source.stage(NAME, blocks, 8 if is_large else 4)


def _in_tf32(source: Source, x: str) -> str:
    """Rounded to the nearest. The tensor cores would truncate, and so shrink every product."""
    bits = f"(({x}.to(tl.int32, bitcast=True) + 4096) & -8192)"
    return source.let(f"tl.where({x} == {x}, {bits}.to(tl.float32, bitcast=True), {x})")
