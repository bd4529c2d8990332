"""A compiled matrix product that packs blocks straight from any strides, inside the cache."""

import functools
import math
from collections.abc import Iterator

from autolayout.errors import UnfitPlanError
from autolayout.hardware.devices import registers
from autolayout.layers.steps.builder import SPARE_LABEL, Step, StepBuilder, View
from autolayout.layers.steps.pairs import as_matrices, shared_sum, two_inputs
from autolayout.layers.steps.reduce import summed
from autolayout.layers.steps.variant import Variant
from autolayout.program.operations import Dim, Launch
from autolayout.support.strides import even_blocks
from autolayout.targets.cpu.kernels.tiles import TILES, padded
from autolayout.targets.cpu.steps import launch
from autolayout.targets.cpu.steps import tiles_source as kernel
from autolayout.targets.cpu.steps.tiles_source import Group, TileKernel, TileParameters

# A packed block of the right input stays in the second-level cache, which is larger with AVX-512.
_BLOCK_BYTES = {16: 256 << 10, 32: 256 << 10, 64: 576 << 10}
_TASK_ROWS = 1536
_MIN_PRODUCTS = 1 << 17
_LONGEST_PART = 1 << 15  # The blocks of one part of a sum are added one after the other.


def variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    inner, outputs = builder.count(shared_sum(step)), builder.count(step.output)
    if inner < 2 or inner * outputs < _MIN_PRODUCTS or not launch.can_compile(builder):
        return
    first, second = step.inputs
    # With a batch label innermost, each element of a matrix lies in a cache line of its own.
    batch = first.strides.keys() & second.strides.keys() & step.output
    pack = sum(1 << i for i, view in enumerate(step.inputs) if view.innermost() in batch)
    threads = builder.rates.threads
    for swap in (False, True):
        for packs in dict.fromkeys((0, pack, pack | 1 << swap)):
            yield Variant("tiles", packs, swap)
            if step.target is not None and step.target.innermost() in batch:
                yield Variant("tiles", packs, swap, buffered=True)
        if threads > 1 and inner >= 1024 * threads and inner * 8 > outputs:
            yield Variant("tiles", pack, swap, buffered=True, terms=-(-inner // threads))


def emit(builder: StepBuilder, step: Step, variant: Variant) -> View:
    if not launch.can_compile(builder):
        raise UnfitPlanError("there is no such kernel")
    first, second = [launch.readable(builder, view) for view in two_inputs(builder, step)]
    copy = functools.partial(launch.copy, builder)
    m = as_matrices(builder, step, variant, (first, second), copy, variant.pack)
    products = builder.count(m.batch + m.rows + m.columns + m.inner)
    threads = launch.threads_for(builder, products * builder.rates.threads / builder.rates.products)
    out, parts = m.out, min(threads, builder.count(m.inner)) if variant.terms else 1
    if builder.usual_count(m.inner) > _LONGEST_PART:
        parts = max(parts, 2, -(-builder.count(m.inner) // _LONGEST_PART))
    if parts > 1:
        out = launch.partial_sums(builder, m.batch + m.rows + m.columns, parts)
    views = [m.left, m.right, out]
    reals = 2 if builder.dtype.is_complex else 1
    batch, rows = [_group(builder, labels, views, None) for labels in (m.batch, m.rows)]
    # Tables of offsets take any order, and whole registers are stored along the columns.
    columns = _group(builder, out.order(m.columns), views, (0, 1, 1))
    inner = _group(builder, m.inner, views, (1, 0, 0))

    count, width = registers()[0], launch.widest(builder.dtype)
    itemsize = builder.dtype.itemsize // reals

    usual = builder.usual_count(m.rows), builder.usual_count(m.columns) * reals
    tile = min(TILES[count], key=lambda tile: kernel.padded_products(tile, width, *usual))
    panel = tile.registers * width
    depth = padded(even_blocks(-(-inner.size // parts), kernel.MAX_DEPTH), reals)
    widest = (
        min(_BLOCK_BYTES[registers()[1]] // (depth * itemsize), kernel.MAX_COLUMNS) // panel * panel
    )
    row_tasks, column_tasks = _tasks(batch.size * parts, rows.size, columns.size, widest, threads)
    task_rows = padded(-(-rows.size // row_tasks), tile.rows)
    task_columns = padded(-(-columns.size // column_tasks), panel)
    reading = _reading(builder, m.left, rows, inner)
    per_thread = padded(kernel.BLOCK_ROWS * padded(depth, width) + task_columns * depth, 64)
    labels = frozenset(m.columns + m.inner)
    scratch = builder.scratch(threads * per_thread // reals, builder.dtype, labels)

    sharing = threads, parts, out.strides.get(SPARE_LABEL, 0) * reals, task_rows, task_columns
    groups, tasks = (batch, rows, columns, inner), (row_tasks, column_tasks)
    parameters = TileParameters(*sharing, depth, reading, per_thread, groups, tasks)
    dtypes = (m.left.dtype, m.right.dtype, builder.dtype)
    windows = tuple(map(View.window, [*views, scratch]))
    builder.emit(Launch(windows, TileKernel(dtypes, width, tile), parameters))
    if parts == 1 and step.target is not None and out is not step.target:
        return copy(out, step.target)
    return summed(builder, out, step.output, step.target)


def _group(
    builder: StepBuilder, labels: list[str], views: list[View], halves: tuple[int, ...] | None
) -> Group:
    """`halves`: for complex numbers, the strides from a real part to its imaginary part."""
    dims = builder.dims(labels, views)
    if builder.dtype.is_complex:
        dims = [Dim(dim.label, dim.size, tuple([2 * s for s in dim.strides])) for dim in dims]
        if halves and dims and dims[-1].strides == tuple([2 * s for s in halves]):
            dims[-1] = Dim(dims[-1].label, 2 * dims[-1].size, halves)
        elif halves:
            dims.append(Dim("", 2, halves))
    return Group(tuple(dims), math.prod([dim.size for dim in dims]))


def _tasks(items: int, rows: int, columns: int, widest: int, threads: int) -> tuple[int, int]:
    """Into how many blocks to cut the rows and the columns, so that all threads have work."""
    row_tasks, column_tasks = -(-rows // _TASK_ROWS), -(-columns // widest)
    while (tasks := items * column_tasks * row_tasks) % threads and tasks < 6 * threads:
        if rows / row_tasks > columns / column_tasks:
            row_tasks += 1
        else:
            column_tasks += 1
    return row_tasks, column_tasks


def _reading(builder: StepBuilder, left: View, rows: Group, inner: Group) -> int:
    along_rows, along_depth = rows.stride(kernel.LEFT), inner.stride(kernel.LEFT)
    near = along_depth * left.dtype.itemsize <= launch.CACHE_LINE // 4
    if len(inner.dims) == 1 and near and left.dtype == builder.dtype:
        return kernel.IN_PLACE
    return kernel.PACKED_BY_DEPTH if along_rows < along_depth else kernel.PACKED_BY_ROW
