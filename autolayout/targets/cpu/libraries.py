"""Layers by oneDNN and MKL, with weights that are packed once. They need no compiler."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from autolayout.layers.convolution import (
    IN_16_BITS,
    Layer,
    Sizes,
    drifts_with_channels_last,
)
from autolayout.layers.epilogue import finished
from autolayout.layers.finite import require_finite
from autolayout.layers.lowering import Lowering
from autolayout.program.builder import Builder
from autolayout.program.call import Call, named
from autolayout.program.symbolic import untraced
from autolayout.program.windows import (
    Window,
    channels_last,
    dense,
    permuted,
    viewed,
    with_ones,
    without_ones,
)
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.cpu.routines import chain
from autolayout.torch_api import libraries as torch_libraries

_MAX_TERMS_FOR_MKL = 1024


def _for_onednn(builder: Builder, layer: Layer) -> list[int]:
    suits = (
        layer.weight.slot in builder.steady
        and torch_libraries.has_onednn()
        and not layer.is_transposed
    )
    if not suits or (not layer.is_product and drifts_with_channels_last(layer)):
        return []
    is_narrow = layer.dtype in HALF_DTYPES and torch_libraries.cpu_multiplies_in(layer.dtype)
    return [0, IN_16_BITS] if is_narrow else [0]


def _by_onednn(builder: Builder, layer: Layer, variant: int) -> Window:
    dtype = layer.dtype if variant == IN_16_BITS else torch.float32
    return (_product if layer.is_product else _convolution)(builder, layer, dtype)


def _for_mkl(builder: Builder, layer: Layer) -> list[int]:
    suits = layer.weight.slot in builder.steady and layer.is_product and torch_libraries.has_mkl()
    return [layer.sizes[2]] * suits


def _by_mkl(builder: Builder, layer: Layer, packed_rows: int) -> Window:
    """Each other number of rows would need a copy of its own, so oneDNN takes those.

    It also takes long sums, whose terms MKL adds all in a row on some CPUs, so that they drift.
    """
    rows, depth = layer.sizes[2], layer.x.shape[1]
    by_mkl = packed_rows == rows and depth <= _MAX_TERMS_FOR_MKL
    return _product(builder, layer, torch.float32, by_mkl)


ONEDNN = Lowering(_for_onednn, _by_onednn)
MKL = Lowering(_for_mkl, _by_mkl, takes_any_variant=True)


def _convolution(builder: Builder, layer: Layer, dtype: torch.dtype) -> Window:
    """By oneDNN. Returns the result, with its channels last."""
    flat = int(layer.x.shape[2] == layer.taps[0] == layer.sizes[0] == 1 and not layer.padding[0])
    order = channels_last(5 - flat)
    x = builder.laid_out(without_ones(layer.x, 2, flat), order, dtype)
    settings: Any = (
        *(list(x[flat:]) for x in (layer.padding, layer.stride, layer.dilation)),
        layer.groups,
    )
    weight = without_ones(layer.weight, 2, flat)

    # oneDNN packs for the sizes that it is told, and repacks in every call that needs another form.
    pixels = math.prod(x.shape[2:])
    key = "onednn", str(settings), x.shape[0].bit_length(), pixels.bit_length() // 2
    packed = _kept(
        builder, weight, dtype, key, named(_pack_for_convolution, untraced(x.shape), settings)
    )
    bias = layer.bias and builder.laid_out(layer.bias, (0,), dtype)
    shape = [size for dim, size in enumerate(layer.shape) if dim != 2 or not flat]
    like = dense(shape, x.dtype, order)
    out = builder.call(named(torch_libraries.convolution, settings), (x, packed, bias), like)
    return _finished(builder, layer, with_ones(out, 2, flat))


def _finished(builder: Builder, layer: Layer, out: Window) -> Window:
    return finished(builder, layer, out, functools.partial(chain.emit, builder))


def _pack_for_convolution(shape: Sizes, settings: Any, weight: Tensor) -> Tensor:
    require_finite(weight)
    return torch_libraries.pack_for_convolution(weight, shape, settings)


def _kept(
    builder: Builder, weight: Window, dtype: torch.dtype, key: Hashable, pack: Call, nbytes: int = 0
) -> Window:
    """A copy in a library's own form, which has no strides."""

    def emit(builder: Builder, weight: Window) -> Window:
        return builder.call(named(_in_dtype, pack, dtype), [weight], dense((), dtype))

    return builder.derived(
        weight, (key, dtype), emit, nbytes or dense(weight.shape, dtype).nbytes()
    )


def _in_dtype(pack: Callable[[Tensor], Tensor], dtype: torch.dtype, weight: Tensor) -> Tensor:
    return pack(weight.to(dtype))


def _product(builder: Builder, layer: Layer, dtype: torch.dtype, by_mkl: bool = False) -> Window:
    """For a layer that is a matrix product. MKL's packing holds for one number of rows."""
    (rows,), columns = layer.sizes[2:], layer.columns
    x = builder.laid_out(permuted(layer.x, (4, 1)), (0, 1), dtype)
    weight = permuted(layer.weight, (0, 1))
    bias = layer.bias and builder.laid_out(layer.bias, (0,), dtype)
    if by_mkl:
        nbytes = torch_libraries.mkl_packed_bytes(dense(weight.shape, dtype).nbytes())
        pack, call = (
            named(torch_libraries.pack_for_mkl, rows),
            named(torch_libraries.mkl_linear, columns),
        )
        packed = _kept(builder, weight, dtype, ("mkl", rows), pack, nbytes)
    else:
        call = named(torch_libraries.linear)
        packed = _kept(builder, weight, dtype, "onednn", named(torch_libraries.pack_for_linear))
    out = builder.call(call, (x, packed, bias), dense((rows, columns), x.dtype))
    return _finished(builder, layer, viewed(out, layer.shape, (0, 1, 0, 0, columns)))
