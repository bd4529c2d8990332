"""Matrix products on strided views, in a Python loop over the labels that do not merge."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from autolayout.contraction.lowerings.builder import (
    Builder,
    Dim,
    Operation,
    Slots,
    Step,
    View,
    offsets,
)
from autolayout.contraction.lowerings.pairs import as_matrices, shared_sum, two_inputs
from autolayout.contraction.lowerings.reduce import is_contiguous, offer_shortcut
from autolayout.contraction.planning.problem import HALF_DTYPES
from autolayout.contraction.planning.recipe import Variant
from autolayout.errors import UnfitPlanError

_MAX_CALLS = 4096
_ABSENT = Dim("", 1, (0, 0, 0))
_NAIVE_BELOW = 400  # Torch multiplies smaller matrices in a plain loop, without BLAS.
_LEFT, _RIGHT, _OUT = range(3)


def variants(builder: Builder, step: Step) -> Iterator[Variant]:
    if not shared_sum(step):
        return
    for pack in range(4):
        if step.target is not None:
            yield Variant("gemm", pack)
        if step.target is None or len(step.output) > 1:
            yield Variant("gemm", pack, buffered=True)
            yield Variant("gemm", pack, swap=True, buffered=True)
    if step.target is not None and len(step.output) == 1:
        yield Variant("gemm", 3, buffered=True)  # This one fits every step.


def emit(builder: Builder, step: Step, variant: Variant) -> View:
    inputs = two_inputs(builder, step)
    converts = (inputs[0].dtype != builder.dtype) | (inputs[1].dtype != builder.dtype) << 1
    m = as_matrices(builder, step, variant, inputs, builder.copy, variant.pack | converts)
    views = [m.left, m.right, m.out]
    groups = [builder.dims(labels, views) for labels in (m.rows, m.columns, m.inner)]
    rows, columns, inner = _largest_product(groups)
    summed = [dim for dim in groups[2] if dim is not inner]
    others = [dim for dim in groups[0] + groups[1] if dim is not rows and dim is not columns]
    others += builder.dims(m.batch, views)
    batch = max(others, key=lambda dim: dim.size, default=_ABSENT)
    looped = [dim for dim in others if dim is not batch]
    calls = math.prod([dim.size for dim in looped + summed])
    if calls > _MAX_CALLS or (summed and builder.dtype in HALF_DTYPES):
        raise UnfitPlanError("the labels do not merge")

    sides = [(_LEFT, rows, inner), (_RIGHT, inner, columns), (_OUT, rows, columns)]
    if (rows.strides[_OUT] == 1 and columns.strides[_OUT] > 1) or (
        variant.swap and 1 in (rows.size, columns.size)
    ):  # Batched products are fast only with a row-major result.
        sides = [(_RIGHT, columns, inner), (_LEFT, inner, rows), (_OUT, columns, rows)]
    layouts = []
    for side, first, second in sides:
        shape: tuple[int, ...] = (first.size, second.size)
        strides: tuple[int, ...] = _blas_strides(side, first, second) or ()
        if batch is not _ABSENT:
            shape, strides = (batch.size, *shape), (batch.strides[side], *strides)
        layouts.append((shape, strides))

    operation: Operation
    if calls == 1:
        product = torch.mm if batch is _ABSENT else torch.bmm
        x, y, z = [builder.getter(views[s[0]], *at) for s, at in zip(sides, layouts, strict=True)]
        operation = lambda slots: product(x(slots), y(slots), out=z(slots))  # noqa: E731
        offer_shortcut(builder, m.out, *layouts[2], lambda slots: product(x(slots), y(slots)))
    else:
        operation = _loop(views, [side for side, _, _ in sides], layouts, looped, summed)
    seconds = _seconds(builder, rows.size, columns.size, inner.size, is_contiguous(*layouts[2]))
    moved = sum(math.prod(n for n, s in zip(*at, strict=True) if s) for at in layouts)
    seconds = seconds * batch.size + moved / builder.rates.elements + 4 * builder.rates.call
    builder.emit(operation, calls * seconds)
    builder.free(m.left, m.right)
    return m.out


def _blas_strides(side: int, first: Dim, second: Dim) -> tuple[int, int] | None:
    """Strides with which BLAS takes the matrix as it lies, or None if torch would copy it."""
    down, across = first.strides[side], second.strides[side]
    if first.size == 1:
        return (second.size, 1) if second.size == 1 or across == 1 else (1, across)
    if second.size == 1:
        return (down, 1)
    if (across == 1 and down >= second.size) or (down == 1 and across >= first.size):
        return down, across
    return None


def _largest_product(groups: Sequence[list[Dim]]) -> tuple[Dim, Dim, Dim]:
    """One dimension of each group, such that all three matrices need no copy."""
    options = [
        [dim for dim in dims if 1 in dim.strides or dim.size == max(d.size for d in dims)]
        for dims in groups
    ]
    best, volume = None, 0
    for rows, columns, inner in itertools.product(*(dims or [_ABSENT] for dims in options)):
        if (
            rows.size * columns.size * inner.size > volume
            and _blas_strides(_LEFT, rows, inner)
            and _blas_strides(_RIGHT, inner, columns)
            and _blas_strides(_OUT, rows, columns)
        ):
            best, volume = (rows, columns, inner), rows.size * columns.size * inner.size
    if best is None:
        raise UnfitPlanError("a matrix has no unit stride")
    return best


def _seconds(builder: Builder, rows: int, columns: int, inner: int, dense_out: bool) -> float:
    """The arithmetic of one matrix product in a batch."""
    threads = builder.problem.threads
    if builder.problem.device.type != "cpu":
        return (rows + 16) * (columns + 16) * (inner + 4) / builder.rates.products
    if rows * columns * inner < _NAIVE_BELOW:
        return rows * columns * (inner + 3) * 1e-9 / threads
    start = 3e-7 / threads if dense_out else 2.5e-6
    return start + (rows + 6) * (columns + 6) * (inner + 4) / builder.rates.products


def _loop(
    views: list[View],
    sides: list[int],
    layouts: list[tuple[tuple[int, ...], tuple[int, ...]]],
    looped: list[Dim],
    summed: list[Dim],
) -> Operation:
    batched = len(layouts[0][0]) == 3
    product = torch.bmm if batched else torch.mm
    accumulate = torch.Tensor.baddbmm_ if batched else torch.Tensor.addmm_
    x_at, y_at, z_at = layouts
    x_side, y_side, _ = sides

    def operation(slots: Slots) -> None:
        x, y, z = [slots[views[side].slot] for side in sides]
        bases = [int(slots[view.slot].storage_offset()) + view.offset for view in views]
        terms = offsets(summed, [0, 0, 0])
        for start in offsets(looped, bases):
            out = z.as_strided(*z_at, start[_OUT])
            for term in terms:
                left = x.as_strided(*x_at, start[x_side] + term[x_side])
                right = y.as_strided(*y_at, start[y_side] + term[y_side])
                if term is terms[0]:
                    product(left, right, out=out)
                else:
                    accumulate(out, left, right)

    return operation
