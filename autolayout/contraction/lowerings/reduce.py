"""Sums labels of one input with `torch.sum`."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from autolayout.contraction.lowerings.builder import Builder, Dim, Getter, Step, View, offsets
from autolayout.contraction.planning.problem import HALF_DTYPES
from autolayout.contraction.planning.recipe import Variant
from autolayout.errors import UnfitPlanError

_LONG_ROW = 64
_LONG_SLICE = 1 << 16
_FEW_TERMS = 32


def variants(builder: Builder, step: Step) -> Iterator[Variant]:
    if len(step.inputs) == 1:
        yield Variant("reduce")
        if step.target is not None and len(step.output) > 1:
            yield Variant("reduce", buffered=True)


def emit(builder: Builder, step: Step, variant: Variant) -> View:
    if len(step.inputs) != 1:
        raise UnfitPlanError("reduce takes one input")
    return summed(builder, step.inputs[0], step.output, None if variant.buffered else step.target)


def summed(builder: Builder, view: View, keep: Collection[str], target: View | None = None) -> View:
    """`view` with only the labels in `keep`. It is returned as it is if it has no others."""
    order = view.order(view.strides)
    kept = [label for label in order if label in keep]
    if len(kept) == len(order):
        return view
    if builder.dtype in HALF_DTYPES and builder.problem.device.type == "cpu":
        in_float32 = 4 * (builder.count(order) + builder.count(kept))  # Torch converts it first.
        builder.hidden_bytes = max(builder.hidden_bytes, in_float32)
    if view.dtype != builder.dtype:
        view = builder.converted(view)
    # Torch sums long rows at memory speed, but not together with labels that lie close.
    near = [label for label in order if label not in keep and view.strides[label] < _LONG_ROW]
    if near and len(kept) + len(near) < len(order) and _sums_in_two_passes(builder, view, keep):
        view = summed(builder, view, kept + near)
        order = view.order(view.strides)
    out = target or builder.new(kept)
    dims = builder.dims(order, (view, out))
    axes = [i for i, dim in enumerate(dims) if not dim.strides[1]]
    read = builder.getter(view, tuple(d.size for d in dims), tuple(d.strides[0] for d in dims))
    shape = tuple(dim.size for dim in dims if dim.strides[1])
    strides = tuple(dim.strides[1] for dim in dims if dim.strides[1])
    write, dtype = builder.getter(out, shape, strides), builder.dtype
    seconds = builder.pass_seconds(order, (view, out))
    if _adds_slices(builder, dims):
        first = builder.getter(view, shape, tuple(d.strides[0] for d in dims if d.strides[1]))
        shifts = [shift for shift, _ in offsets([dims[axis] for axis in axes], [0, 0])]
        builder.emit(lambda slots: _add_slices(first(slots), shifts, write(slots)), seconds)
    else:
        builder.emit(
            lambda slots: torch.sum(read(slots), axes, dtype=dtype, out=write(slots)), seconds
        )
        offer_shortcut(
            builder, out, shape, strides, lambda x: torch.sum(read(x), axes, dtype=dtype)
        )
    builder.free(view)
    return out


def _adds_slices(builder: Builder, dims: list[Dim]) -> bool:
    """On the CPU, a few long slices add up several times faster than `sum` reduces them."""
    terms = math.prod([dim.size for dim in dims if not dim.strides[1]])
    elements = math.prod([dim.size for dim in dims if dim.strides[1]])
    long_rows = dims[-1].strides == (1, 1) and dims[-1].size >= _LONG_ROW
    exact = builder.problem.device.type == "cpu" and builder.dtype not in HALF_DTYPES
    return exact and long_rows and terms <= _FEW_TERMS and elements >= _LONG_SLICE


def _add_slices(first: Tensor, shifts: list[int], out: Tensor) -> None:
    start = first.storage_offset()
    second, *others = [first.as_strided(first.shape, first.stride(), start + s) for s in shifts[1:]]
    torch.add(first, second, out=out)
    for other in others:
        out.add_(other)


def _sums_in_two_passes(builder: Builder, view: View, keep: Collection[str]) -> bool:
    """Whether a big input has summed labels on both sides of a kept one."""
    runs = itertools.groupby(view.order(view.strides), key=keep.__contains__)
    scattered = sum(not is_kept for is_kept, _ in runs) > 1
    return scattered and builder.count(view.strides) > 1 << 18 and builder.dtype not in HALF_DTYPES


def offer_shortcut(
    builder: Builder, out: View, shape: tuple[int, ...], strides: tuple[int, ...], call: Getter
) -> None:
    """Note that `call`, which returns a contiguous tensor, makes the result by itself."""
    if out.slot != builder.result_slot or not is_contiguous(shape, strides):
        return
    result = builder.problem.result
    shortcut: Callable[..., Tensor] = call
    if (result.shape, result.strides) != (shape, strides):
        shortcut = lambda x: call(x).as_strided(result.shape, result.strides)  # noqa: E731
    builder.shortcut = shortcut


def is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    dense = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != dense:
            return False
        dense *= size
    return True
