"""What follows the bias of a layer that a library has summed.

oneDNN could fuse it, but its fused operators turn NaN into numbers.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from autolayout.layers.chain import HALF_RANGE, MAX_INPUTS, Chain, Step
from autolayout.layers.convolution import IDENTITY, Activation, Layer
from autolayout.layers.half_range import to_half_range
from autolayout.program.builder import Builder
from autolayout.program.call import named
from autolayout.program.windows import Window, broadcast, permuted, with_ones
from autolayout.support.strides import order_of


def finished(
    builder: Builder, layer: Layer, out: Window, fused: Callable[[Chain], Window]
) -> Window:
    """In one pass by `fused` if the program may have kernels, and else in place by torch."""
    if layer.scale or layer.residual or layer.activation != IDENTITY:
        out = builder.widened(out)
    checks_range = layer.dtype == torch.float16 != out.dtype
    scaling = [with_ones(x, 1, 3) for x in (layer.scale, layer.shift) if x]
    if builder.copier is None:
        _by_torch(builder, layer, out, scaling, checks_range)
        return out
    inputs, steps = [out], list[Step]()

    def then(name: str, other: Window | None = None, *numbers: float) -> None:
        last = MAX_INPUTS + len(steps) - 1 if steps else 0
        steps.append(Step(name, last, len(inputs) if other else last, *numbers))
        inputs.extend([broadcast(builder.widened(other), out.shape)] if other else ())

    def keep_in_range() -> None:
        if checks_range:
            then(HALF_RANGE)

    keep_in_range()
    if scaling:
        then("mul", scaling[0])
        then("add", scaling[1])
        keep_in_range()
    if layer.residual is not None:
        then("mul" if layer.is_gated else "add", layer.residual)
        keep_in_range()
    if layer.activation != IDENTITY:
        then(layer.activation.name, None, *layer.activation[1:])
    return fused(Chain(tuple(steps), inputs, order_of(out.shape, out.strides))) if steps else out


def _by_torch(
    builder: Builder, layer: Layer, out: Window, scaling: list[Window], checks_range: bool
) -> None:
    # Torch's GELU is ten times as fast on a tensor that it takes for contiguous.
    flat = permuted(out, order_of(out.shape, out.strides))

    def keep_in_range() -> None:
        if checks_range:
            builder.write(named(to_half_range), flat)

    keep_in_range()
    if scaling:
        builder.write(named(_scale), out, *scaling)
        keep_in_range()
    if layer.residual is not None:
        builder.write(named(Tensor.mul_ if layer.is_gated else Tensor.add_), out, layer.residual)
        keep_in_range()
    if layer.activation != IDENTITY:
        builder.write(named(Activation.apply, layer.activation), flat)


def _scale(out: Tensor, scale: Tensor, shift: Tensor) -> None:
    torch.addcmul(shift, out, scale, out=out)
