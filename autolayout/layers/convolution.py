"""A convolution in three dimensions, with what follows it. A matrix product is one too."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.program.windows import (
    Window,
    channels_last,
    permuted,
    sliced,
    viewed,
    with_ones,
)
from autolayout.torch_api.layouts import LONGEST_CONVOLUTION

CHANNELS_LAST = channels_last(5)
# As in activations.h.
ACTIVATIONS = ("clamp", "leaky_relu", "gelu", "gelu_tanh", "silu", "hardswish", "sigmoid")
_LARGEST_FOR_GELU = 1e38

IN_16_BITS = 16  # The variant of a library's lowering that computes in the layer's own dtype.
# A kept copy of a large weight of a product must be so much faster than reading it in place, since
# such weights are most of a transformer's memory.
_COPY_MARGIN, _LARGE_WEIGHT = 1.3, 1 << 16

_ONEDNN_BLOCK = 16

Sizes = tuple[int, ...]


class Activation(NamedTuple):
    name: str = "clamp"
    low: float = -math.inf  # Or the slope of a leaky ReLU.
    high: float = math.inf

    def apply(self, x: Tensor) -> Tensor:
        """In place, by torch."""
        aten = torch.ops.aten
        if self.name == "clamp":
            return x.clamp_(self.low, self.high)
        if self.name == "leaky_relu":
            return aten.leaky_relu_(x, self.low)
        if self.name == "gelu" and _has_huge_value(x):
            raise DeclinedError("torch's GELU of such a value depends on the layout")
        if self.name == "gelu_tanh":
            return aten.gelu_(x, approximate="tanh")
        return getattr(aten, f"{self.name}_")(x)


def _has_huge_value(x: Tensor) -> bool:
    if not x.numel() or x.amax() < _LARGEST_FOR_GELU:
        return False
    return bool((x >= _LARGEST_FOR_GELU).any())  # The maximum may have been a NaN.


IDENTITY, RELU = Activation(), Activation(low=0.0)


class Layer(NamedTuple):
    """activation((x * weight + bias) * scale + shift + residual).

    The bias, the scale and the shift are vectors. The others have five dimensions. Each may be in
    16 bits. A lowering gives the result in float32, or else in `dtype`.
    """

    x: Window
    weight: Window
    bias: Window | None
    sizes: Sizes  # Of the result's pixels.
    stride: Sizes = (1, 1, 1)
    padding: Sizes = (0, 0, 0)
    dilation: Sizes = (1, 1, 1)
    groups: int = 1
    is_transposed: bool = False
    residual: Window | None = None
    activation: Activation = IDENTITY
    is_product: bool = False  # Its rows are the pixels of one line.
    scale: Window | None = None  # It comes with a shift.
    shift: Window | None = None
    out: Window | None = None  # Only for a lowering that writes parts.
    dtype: torch.dtype = torch.float32  # The plain call's. Beyond its range, a value is infinite.
    siblings: tuple[Window, ...] = ()  # The weights that `weight` would join, if any.
    is_gated: bool = False  # Only for a product: the residual is a factor.

    @property
    def affine(self) -> tuple[Window | None, Window | None, Window | None]:
        return self.bias, self.scale, self.shift

    @property
    def columns(self) -> int:
        """The channels of the result."""
        return self.weight.shape[1] * self.groups if self.is_transposed else self.weight.shape[0]

    @property
    def taps(self) -> Sizes:
        return self.weight.shape[2:]

    @property
    def shape(self) -> Sizes:
        """Of the result."""
        return self.x.shape[0], self.columns, *self.sizes

    def grouped_weight(self) -> Window:
        """As [group][column][channel][three taps]."""
        (count, *shape), (step, *strides) = self.weight.shape, self.weight.strides
        each = count // self.groups
        weight = viewed(self.weight, (self.groups, each, *shape), (each * step, step, *strides))
        return permuted(weight, (0, 2, 1, 3, 4, 5)) if self.is_transposed else weight


class WeightGradient(NamedTuple):
    layer: Layer
    y: Window  # The gradient of the layer's result.


def product_layer(x: Window, weight: Window, added: Window | None) -> Layer:
    """For matrices: `x @ weight.T + added`."""
    rows = x.shape[0]

    def as_line(matrix: Window) -> Window:
        return viewed(
            matrix,
            (1, matrix.shape[1], 1, 1, rows),
            (0, matrix.strides[1], 0, 0, matrix.strides[0]),
        )

    layer = Layer(as_line(x), with_ones(weight, 2, 3), None, (1, 1, rows), is_product=True)
    if added is not None and (rows == 1 or not added.strides[0]):
        return layer._replace(bias=permuted(added, (1,)))
    return layer._replace(residual=added and as_line(added))


class Part(NamedTuple):
    """An ordinary convolution that makes some pixels of a layer's result."""

    weight: Window  # As `Layer.grouped_weight`.
    out: Window
    residual: Window | None
    stride: Sizes
    padding: Sizes


def drifts_with_channels_last(layer: Layer) -> bool:
    """There oneDNN adds all of a result's terms in a row, and elsewhere in blocks of channels."""
    channels = layer.x.shape[1] // layer.groups
    return channels > _ONEDNN_BLOCK and channels * math.prod(layer.taps) > LONGEST_CONVOLUTION


def copy_margin(weights: int) -> float:
    """For a product with so many weights."""
    return _COPY_MARGIN if weights >= _LARGE_WEIGHT else 1.0


def has_parts(layer: Layer) -> bool:
    return not layer.is_transposed or all(
        1 in x for x in zip(layer.stride, layer.dilation, strict=True)
    )


def parts(layer: Layer, out: Window) -> Iterator[Part]:
    """A transposed convolution is an ordinary one for each phase of its stride, with taps reversed.

    With stride 2, padding 1 and the taps a b c, the even pixels are x * (b), the odd x * (c a).
    """
    whole = Part(layer.grouped_weight(), out, layer.residual, layer.stride, layer.padding)
    found: list[Any] = [
        whole._replace(stride=(1, 1, 1), padding=()) if layer.is_transposed else whole
    ]
    for axis in range(3 if layer.is_transposed else 0):
        phases = range(min(layer.stride[axis], layer.sizes[axis]))
        found = [_phase(layer, part, axis, phase) for part in found for phase in phases]
    return iter(found)


def _phase(layer: Layer, part: Part, axis: int, phase: int) -> Part:
    stride = layer.stride[axis]
    shift, first = divmod(phase + layer.padding[axis], stride)
    taps = len(range(first, layer.taps[axis], stride))
    pixels = -((phase - layer.sizes[axis]) // stride)
    return part._replace(
        weight=sliced(part.weight, 3 + axis, first + stride * (taps - 1), taps, -stride),
        out=sliced(part.out, 2 + axis, phase, pixels, stride),
        residual=part.residual and sliced(part.residual, 2 + axis, phase, pixels, stride),
        padding=(*part.padding, (taps - 1) * layer.dilation[axis] - shift),
    )
