"""Layers by oneDNN and MKL, with weights that are packed once. They need no compiler."""

import functools
from typing import Any

import torch
from torch import Tensor

from autolayout.layers.convolution import IDENTITY, Layer
from autolayout.layers.finite import require_finite
from autolayout.program.builder import Derivation, Schedule, nbytes_of
from autolayout.program.operations import Window
from autolayout.program.windows import (
    channels_last,
    permuted,
    viewed,
    with_ones,
    without_ones,
)
from autolayout.support.strides import dense_strides
from autolayout.targets.cpu.routines.copy import laid_out
from autolayout.torch_api import libraries as torch_libraries


def convolution(schedule: Schedule, layer: Layer) -> Window:
    """By oneDNN. Returns the result, with its channels last."""
    flat = int(layer.x.shape[2] == layer.taps[0] == layer.sizes[0] == 1 and not layer.padding[0])
    order = channels_last(5 - flat)
    x = laid_out(schedule, without_ones(layer.x, 2, flat), order)
    settings: Any = (
        *(list(x[flat:]) for x in (layer.padding, layer.stride, layer.dilation)),
        layer.groups,
    )
    weight = without_ones(layer.weight, 2, flat)

    def pack(weight: Tensor) -> Tensor:
        require_finite(weight)
        return torch_libraries.pack_for_convolution(weight, x.shape, *settings)

    def convolve(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        return torch_libraries.convolution(x, packed, bias, *settings)

    # oneDNN packs for the sizes that it is told, and repacks in every call that needs another form.
    key = "onednn", str(settings), tuple(size.bit_length() for size in x.shape)
    packed = schedule.fetch(weight, Derivation(key, pack, nbytes_of(weight)))
    bias = layer.bias and laid_out(schedule, layer.bias, (0,))
    shape = [size for dim, size in enumerate(layer.shape) if dim != 2 or not flat]
    out = with_ones(
        schedule.call(convolve, (x, packed, bias), shape, dense_strides(shape, order)), 2, flat
    )
    return finished(schedule, layer, out)


def product(schedule: Schedule, layer: Layer, by_mkl: bool) -> Window:
    """For a layer that is a matrix product. MKL's packing holds for one number of rows."""
    (rows,), columns = layer.sizes[2:], layer.columns
    x = laid_out(schedule, permuted(layer.x, (4, 1)), (0, 1))
    weight = permuted(layer.weight, (0, 1))
    bias = layer.bias and laid_out(schedule, layer.bias, (0,))
    if by_mkl:
        pack = functools.partial(torch_libraries.pack_for_mkl, rows=rows)
        nbytes = torch_libraries.mkl_packed_bytes(nbytes_of(weight))
        packed = schedule.fetch(weight, Derivation(("mkl", rows), pack, nbytes))
        out = schedule.call(
            functools.partial(torch_libraries.mkl_linear, columns=columns),
            (x, packed, bias),
            (rows, columns),
            (columns, 1),
        )
    else:
        derivation = Derivation("onednn", torch_libraries.pack_for_linear, nbytes_of(weight))
        packed = schedule.fetch(weight, derivation)
        out = schedule.call(
            torch_libraries.linear, (x, packed, bias), (rows, columns), (columns, 1)
        )
    return finished(schedule, layer, viewed(out, layer.shape, (0, 1, 0, 0, columns)))


def finished(schedule: Schedule, layer: Layer, out: Window) -> Window:
    """By torch's own operators, since oneDNN's fused ones turn a NaN into a number."""
    if layer.scale is not None and layer.shift is not None:
        schedule.write(_scale, out, *(with_ones(x, 1, 3) for x in (layer.scale, layer.shift)))
    if layer.residual is not None:
        schedule.write(Tensor.add_, out, layer.residual)
    if layer.activation != IDENTITY:
        schedule.write(layer.activation.apply, out)
    return out


def _scale(out: Tensor, scale: Tensor, shift: Tensor) -> None:
    torch.addcmul(shift, out, scale, out=out)
