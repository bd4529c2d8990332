"""Adds the few terms of a short sum one by one, with `addcmul_`."""

from collections.abc import Iterator

from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.builder import Step, StepBuilder, View
from autolayout.layers.steps.pairs import following, shared_sum, two_inputs
from autolayout.layers.steps.variant import Variant
from autolayout.program.operations import Multiply
from autolayout.support.dtypes import HALF_DTYPES

_MAX_TERMS = 8


def variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    if 1 < builder.count(shared_sum(step)) <= _MAX_TERMS:
        yield Variant("unrolled")
        if len(step.output) > 1:
            yield Variant("unrolled", pack=3, buffered=True)


def emit(builder: StepBuilder, step: Step, variant: Variant) -> View:
    summed = sorted(shared_sum(step))
    if builder.count(summed) > _MAX_TERMS or builder.dtype in HALF_DTYPES:
        raise UnfitPlanError("the sum is too long, or would accumulate in half precision")
    inputs = list(two_inputs(builder, step))
    order = [label for label in following(builder, inputs) if label in step.output]
    if variant.pack:  # With the longest label innermost, every operator runs on whole vectors.
        order.sort(key=builder.usual_count)
    for i, view in enumerate(inputs):
        if variant.pack >> i & 1:
            packed = builder.new([label for label in summed + order if label in view.strides])
            inputs[i] = builder.copy(view, packed)
        else:
            inputs[i] = builder.in_working_dtype(view)
    out = (None if variant.buffered else step.target) or builder.new(order)
    windows = builder.windows(out.order(order), (*inputs, out))
    builder.emit(Multiply(windows, tuple(builder.dims(summed, inputs))))
    return out
