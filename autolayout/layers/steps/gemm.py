"""Matrix products on strided views, in a Python loop over the labels that do not merge."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.builder import Step, StepBuilder, View
from autolayout.layers.steps.pairs import as_matrices, shared_sum, two_inputs
from autolayout.layers.steps.variant import Variant
from autolayout.program.operations import Dim, Matmul
from autolayout.support.dtypes import HALF_DTYPES

_MAX_CALLS = 4096
_BLAS_RUN = 256  # BLAS adds about so many terms to the result at a time.
# For some layouts of thin matrices it keeps one running sum, so their layouts are left alone.
_THIN, _LONGEST_THIN_SUM = 4, 1024
_ABSENT = Dim("", 1, (0, 0, 0))
_LEFT, _RIGHT, _OUT = range(3)


def variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    if not shared_sum(step):
        return
    for pack in range(4):
        if step.target is not None:
            yield Variant("gemm", pack)
        if step.target is None or len(step.output) > 1:
            yield Variant("gemm", pack, buffered=True)
            yield Variant("gemm", pack, swap=True, buffered=True)
    if step.target is not None and len(step.output) == 1:
        yield Variant("gemm", 3, buffered=True)  # This one fits whatever `multiply` does not.


def emit(
    builder: StepBuilder,
    step: Step,
    variant: Variant,
    copy: Callable[[View, View], View] | None = None,
) -> View:
    inputs = two_inputs(builder, step)
    converts = (inputs[0].dtype != builder.dtype) | (inputs[1].dtype != builder.dtype) << 1
    m = as_matrices(builder, step, variant, inputs, copy or builder.copy, variant.pack | converts)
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
    is_thin = min(rows.size, columns.size) <= _THIN and inner.size > _LONGEST_THIN_SUM
    is_rearranged = variant.pack or any(view.innermost() in m.batch for view in inputs)
    has_many_terms = inner.size < _BLAS_RUN < math.prod([dim.size for dim in summed])
    if _shows_drift(builder) and (has_many_terms or (is_thin and is_rearranged)):
        raise UnfitPlanError("a long running sum could lose more digits than torch's")

    sides = [(_LEFT, rows, inner), (_RIGHT, inner, columns), (_OUT, rows, columns)]
    if (rows.strides[_OUT] == 1 and columns.strides[_OUT] > 1) or (
        variant.swap and 1 in (rows.size, columns.size)
    ):  # Batched products are fast only with a row-major result.
        sides = [(_RIGHT, columns, inner), (_LEFT, inner, rows), (_OUT, columns, rows)]
    windows = []
    for side, first, second in sides:
        shape: tuple[int, ...] = (first.size, second.size)
        strides: tuple[int, ...] = _blas_strides(side, first, second) or ()
        if batch is not _ABSENT:
            shape, strides = (batch.size, *shape), (batch.strides[side], *strides)
        windows.append(views[side].window(shape, strides))

    def by_side(dims: list[Dim]) -> tuple[Dim, ...]:
        return tuple(d._replace(strides=tuple(d.strides[s] for s, _, _ in sides)) for d in dims)

    left, right, target = windows
    builder.emit(Matmul((left, right, target), by_side(looped), by_side(summed)))
    return m.out


def _shows_drift(builder: StepBuilder) -> bool:
    """Whether the CPU sums in the result's own precision."""
    dtype = builder.stored_dtype
    is_rounded = dtype.is_floating_point or dtype.is_complex
    return is_rounded and dtype not in HALF_DTYPES and builder.rates.on_host


def _blas_strides(side: int, first: Dim, second: Dim) -> tuple[int, int] | None:
    """Strides with which BLAS takes the matrix as it lies, or None if torch would copy it."""
    down, across = first.strides[side], second.strides[side]
    if first.size == 1:
        return (second.size, 1) if second.size == 1 or across == 1 else (1, across)
    if second.size == 1:  # Given as rows of one, BLAS would sum a dot product in a single lane.
        return (1, first.size) if down == 1 and side == _RIGHT else (down, 1)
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
