"""A matrix product by the kernel of layers, which reads its right input where it lies."""

import functools
from collections.abc import Iterator

import torch

from autolayout.errors import UnfitPlanError
from autolayout.layers.convolution import IN_16_BITS, product_layer
from autolayout.layers.steps.builder import Step, StepBuilder, View
from autolayout.layers.steps.pairs import as_matrices, shared_sum, two_inputs
from autolayout.layers.steps.variant import Variant
from autolayout.program.windows import Window
from autolayout.targets.cpu.routines import in_place, pairs
from autolayout.targets.cpu.routines.in_place_blocks import MEMORY_ROWS
from autolayout.targets.cpu.steps import launch

_LARGE = 1 << 16  # Elements of the right input.
_FEW_ROWS = 256  # More repay the packing of `tiles`.
_IN_PAIRS = 2  # The width of the variant that multiplies in bfloat16.


def variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    if builder.dtype != torch.float32 or not (inner := shared_sum(step)):
        return
    for swap in (False, True):
        left, right = step.inputs[:: -1 if swap else 1]
        if builder.count(right.strides) >= _LARGE:
            if builder.count(left.strides.keys() - inner) <= _FEW_ROWS:
                yield Variant("in_place", swap=swap)
            if pairs.suit(builder.stored_dtype):
                yield Variant("in_place", swap=swap, width=_IN_PAIRS)


def emit(builder: StepBuilder, step: Step, variant: Variant) -> View:
    if builder.dtype != torch.float32:
        raise UnfitPlanError("there is no such kernel")
    first, second = [launch.readable(builder, view) for view in two_inputs(builder, step)]
    copy = functools.partial(launch.copy, builder)
    m = as_matrices(builder, step, variant, (first, second), copy, 0)
    weight, left, out = _matrix(builder, m.right, m.columns, m.inner), m.left, m.out
    if m.batch or weight is None:
        raise UnfitPlanError("its right input is no matrix")
    if left.dtype != builder.dtype or not _has_rows(builder, left, m.rows, m.inner):
        left = copy(left, builder.new(m.rows + m.inner))
    if not _has_rows(builder, out, m.rows, m.columns):
        out = builder.new(m.rows + m.columns)
    x, made = _matrix(builder, left, m.rows, m.inner), _matrix(builder, out, m.rows, m.columns)
    assert x and made
    layer = product_layer(x, weight, None)._replace(out=product_layer(made, weight, None).x)
    if not in_place.suits(layer):
        raise UnfitPlanError("its right input cannot be read in place")
    products = max(x.shape[0], MEMORY_ROWS) * builder.count(m.columns + m.inner)
    threads = launch.threads_for(builder, products * builder.rates.threads / builder.rates.products)

    def scratch(floats: int) -> Window:
        return builder.scratch(floats, builder.dtype, frozenset(m.rows + m.inner)).window()

    kernel = in_place.kernel_for(builder.stored_dtype, IN_16_BITS * (variant.width == _IN_PAIRS))
    builder.emit(in_place.launch_of(kernel, layer, threads, scratch))
    return out if step.target is None or step.target is out else copy(out, step.target)


def _matrix(builder: StepBuilder, view: View, rows: list[str], columns: list[str]) -> Window | None:
    """None, unless each group of labels merges into one dimension."""
    groups = [builder.dims(labels, [view]) for labels in (rows, columns)]
    if any(len(dims) > 1 for dims in groups):
        return None
    sizes, strides = zip(
        *[(x[0].size, *x[0].strides) if x else (1, 1) for x in groups], strict=True
    )
    return view.window(sizes, strides)


def _has_rows(builder: StepBuilder, view: View, rows: list[str], columns: list[str]) -> bool:
    matrix = _matrix(builder, view, rows, columns)
    return matrix is not None and matrix.strides[1] == 1
