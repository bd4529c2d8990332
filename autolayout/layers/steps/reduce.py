"""Sums labels of one input with `torch.sum`."""

import itertools
import math
from collections.abc import Collection, Iterator

from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.builder import Step, StepBuilder, View
from autolayout.layers.steps.variant import Variant
from autolayout.program.operations import Sum
from autolayout.program.windows import Window
from autolayout.support.dtypes import HALF_DTYPES

_LONG_ROW = 64
_LONG_SLICE = 1 << 16
_FEW_TERMS = 32


def variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    if len(step.inputs) == 1:
        yield Variant("reduce")
        if step.target is not None and len(step.output) > 1:
            yield Variant("reduce", buffered=True)


def emit(builder: StepBuilder, step: Step, variant: Variant) -> View:
    if len(step.inputs) != 1:
        raise UnfitPlanError("reduce takes one input")
    return summed(builder, step.inputs[0], step.output, None if variant.buffered else step.target)


def summed(
    builder: StepBuilder, view: View, keep: Collection[str], target: View | None = None
) -> View:
    """`view` with only the labels in `keep`. It is returned as it is if it has no others."""
    order = view.order(view.strides)
    kept = [label for label in order if label in keep]
    if len(kept) == len(order):
        return view
    if builder.dtype in HALF_DTYPES and builder.rates.on_host:
        in_float32 = 4 * (builder.count(order) + builder.count(kept))  # Torch converts it first.
        builder.hidden_bytes = max(builder.hidden_bytes, in_float32)
    view = builder.in_working_dtype(view)
    # Torch sums long rows at memory speed, but not together with labels that lie close.
    near = [label for label in order if label not in keep and view.strides[label] < _LONG_ROW]
    if near and len(kept) + len(near) < len(order) and _sums_in_two_passes(builder, view, keep):
        view = summed(builder, view, kept + near)
        order = view.order(view.strides)
    out = target or builder.new(kept)
    source, written = builder.windows(order, (view, out))
    builder.emit(Sum((source, written), _adds_slices(builder, source, written)))
    return out


def _adds_slices(builder: StepBuilder, source: Window, target: Window) -> bool:
    """On the CPU, a few long slices add up several times faster than `sum` reduces them."""
    elements = target.elements()
    long_rows = source.strides[-1] == target.strides[-1] == 1 and source.shape[-1] >= _LONG_ROW
    exact = builder.rates.on_host and builder.dtype not in HALF_DTYPES
    few_terms = math.prod(source.shape) <= _FEW_TERMS * elements
    return exact and long_rows and few_terms and elements >= _LONG_SLICE


def _sums_in_two_passes(builder: StepBuilder, view: View, keep: Collection[str]) -> bool:
    """Whether a big input has summed labels on both sides of a kept one."""
    runs = itertools.groupby(view.order(view.strides), key=keep.__contains__)
    scattered = sum(not is_kept for is_kept, _ in runs) > 1
    return scattered and builder.count(view.strides) > 1 << 18 and builder.dtype not in HALF_DTYPES
