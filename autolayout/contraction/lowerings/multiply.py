"""Multiplies elementwise, then sums, in blocks that stay in the cache."""

from collections.abc import Iterator

import torch

from autolayout.contraction.lowerings.builder import Builder, Slots, Step, View
from autolayout.contraction.lowerings.pairs import (
    following,
    in_working_dtype,
    shared_sum,
    two_inputs,
)
from autolayout.contraction.planning.problem import HALF_DTYPES
from autolayout.contraction.planning.recipe import Variant
from autolayout.errors import UnfitPlanError
from autolayout.hardware.allocation import dense_strides

_BLOCK_BYTES = 1 << 19  # Per thread.
_ACCELERATOR_BLOCK_BYTES = 256 << 20  # Long enough to hide its launches.


def variants(builder: Builder, step: Step) -> Iterator[Variant]:
    if len(step.inputs) == 2:
        yield Variant("multiply")


def emit(builder: Builder, step: Step, variant: Variant) -> View:
    if shared_sum(step) and builder.dtype in HALF_DTYPES:
        raise UnfitPlanError("each product would be rounded to half precision")
    left, right = [in_working_dtype(builder, view) for view in two_inputs(builder, step)]
    order = following(builder, (left, right))
    out = step.target or builder.new([label for label in order if label in step.output])
    if len(order) == len(step.output):
        order = out.order(order)
        x, y, z = builder.getters(order, (left, right, out))
        builder.emit(
            lambda slots: torch.mul(x(slots), y(slots), out=z(slots)),
            builder.pass_seconds(order, (left, right, out)),
        )
    else:
        _multiply_and_sum(builder, order, left, right, out)
    builder.free(left, right)
    return out


def _multiply_and_sum(
    builder: Builder, order: list[str], left: View, right: View, out: View
) -> None:
    dims = builder.dims(order, (left, right, out))
    shape = tuple(dim.size for dim in dims)
    axes = [i for i, dim in enumerate(dims) if not dim.strides[2]]
    x, y = [
        builder.getter(view, shape, tuple(dim.strides[i] for dim in dims))
        for i, view in enumerate((left, right))
    ]
    kept = tuple(dim.size if dim.strides[2] else 1 for dim in dims)
    z = builder.getter(out, kept, tuple(dim.strides[2] or 1 for dim in dims))

    volume, dtype = builder.count(order), builder.dtype
    axis = next((i for i in range(len(dims)) if i not in axes), 0)
    rows = shape[axis]
    if axis not in axes:
        on_host = builder.problem.device.type == "cpu"
        block = _BLOCK_BYTES * builder.problem.threads if on_host else _ACCELERATOR_BLOCK_BYTES
        rows = max(1, min(rows, block // dtype.itemsize * rows // volume))
    elements = volume // shape[axis] * rows
    scratch = builder.scratch(elements, dtype, frozenset(order))
    block_shape = (*shape[:axis], rows, *shape[axis + 1 :])
    products = builder.getter(scratch, block_shape, dense_strides(block_shape, range(len(shape))))

    def operation(slots: Slots) -> None:
        buffer = products(slots)
        if rows == shape[axis]:
            torch.mul(x(slots), y(slots), out=buffer)
            torch.sum(buffer, axes, True, dtype=dtype, out=z(slots))
            return
        blocks = [get(slots).split(rows, axis) for get in (x, y, z)]
        for first, second, total in zip(*blocks, strict=True):
            part = buffer.narrow(axis, 0, first.size(axis))
            torch.sum(torch.mul(first, second, out=part), axes, True, dtype=dtype, out=total)

    seconds = builder.pass_seconds(order, (left, right)) + builder.pass_seconds(order, (out,))
    seconds += volume / builder.rates.elements + 6 * builder.rates.call * (shape[axis] // rows)
    if builder.problem.device.type == "cpu" and len(dims) > 3:  # Torch sums these one by one.
        seconds += volume * 1e-9
    builder.emit(operation, seconds)
    builder.free(scratch)
