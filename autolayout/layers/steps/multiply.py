"""Multiplies elementwise, then sums, in blocks that stay in the cache."""

import math
from collections.abc import Iterator

from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.builder import Step, StepBuilder, View
from autolayout.layers.steps.pairs import following, shared_sum, two_inputs
from autolayout.layers.steps.variant import Variant
from autolayout.program.operations import Multiply, MultiplySum
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.strides import dense_strides

_BLOCK_BYTES = 1 << 19  # Per thread.
_ACCELERATOR_BLOCK_BYTES = 256 << 20  # Long enough to hide its launches.


def variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    if len(step.inputs) == 2:
        yield Variant("multiply")


def emit(builder: StepBuilder, step: Step, variant: Variant) -> View:
    if shared_sum(step) and builder.dtype in HALF_DTYPES:
        raise UnfitPlanError("each product would be rounded to half precision")
    left, right = [builder.in_working_dtype(view) for view in two_inputs(builder, step)]
    order = following(builder, (left, right))
    out = step.target or builder.new([label for label in order if label in step.output])
    if len(order) == len(step.output):
        builder.emit(Multiply(builder.windows(out.order(order), (left, right, out))))
    else:
        _multiply_and_sum(builder, order, left, right, out)
    return out


def _multiply_and_sum(
    builder: StepBuilder, order: list[str], left: View, right: View, out: View
) -> None:
    """Blocks are cut along the outermost dimension that is kept, if there is one."""
    x, y, z = builder.windows(order, (left, right, out))
    axis = next((dim for dim, stride in enumerate(z.strides) if stride), 0)
    volume, rows = builder.count(order), z.shape[axis]
    if z.strides[axis]:
        rates = builder.rates
        nbytes = _BLOCK_BYTES * rates.threads if rates.on_host else _ACCELERATOR_BLOCK_BYTES
        rows = max(1, min(rows, nbytes // builder.dtype.itemsize * rows // volume))
    shape = (*z.shape[:axis], rows, *z.shape[axis + 1 :])
    scratch = builder.scratch(math.prod(shape), builder.dtype, frozenset(order))
    block = scratch.window(shape, dense_strides(shape, range(len(shape))))
    builder.emit(MultiplySum((x, y, z, block), axis))
