"""Layers by oneDNN and MKL, with weights that are packed once. They need no compiler."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from autolayout.layers.convolution import (
    Layer,
    Sizes,
    drifts_with_channels_last,
    finished,
)
from autolayout.layers.finite import require_finite
from autolayout.layers.lowering import Lowering
from autolayout.program.builder import Builder
from autolayout.program.call import Call, named
from autolayout.program.windows import (
    Window,
    channels_last,
    dense,
    permuted,
    viewed,
    with_ones,
    without_ones,
)
from autolayout.torch_api import libraries as torch_libraries

_MAX_ROW_FOR_MKL = 1024


def _for_onednn(builder: Builder, layer: Layer) -> list[int]:
    suits = (
        layer.weight.slot in builder.steady
        and torch_libraries.has_onednn()
        and not layer.is_transposed
    )
    return [0] * (suits and (layer.is_product or not drifts_with_channels_last(layer)))


def _by_onednn(builder: Builder, layer: Layer, _: int) -> Window:
    return _product(builder, layer, False) if layer.is_product else _convolution(builder, layer)


def _for_mkl(builder: Builder, layer: Layer) -> list[int]:
    suits = layer.weight.slot in builder.steady and layer.is_product and torch_libraries.has_mkl()
    return [layer.sizes[2]] * suits


def _by_mkl(builder: Builder, layer: Layer, packed_rows: int) -> Window:
    """Each other number of rows would need a copy of its own, so oneDNN takes those.

    It also takes a long single row, of which MKL would make one sum that drifts.
    """
    rows, depth = layer.sizes[2], layer.x.shape[1]
    drifts = rows == 1 and depth > _MAX_ROW_FOR_MKL
    return _product(builder, layer, by_mkl=packed_rows == rows and not drifts)


ONEDNN = Lowering(_for_onednn, _by_onednn)
MKL = Lowering(_for_mkl, _by_mkl, takes_any_variant=True)


def _convolution(builder: Builder, layer: Layer) -> Window:
    """By oneDNN. Returns the result, with its channels last."""
    flat = int(layer.x.shape[2] == layer.taps[0] == layer.sizes[0] == 1 and not layer.padding[0])
    order = channels_last(5 - flat)
    x = builder.laid_out(without_ones(layer.x, 2, flat), order)
    settings: Any = (
        *(list(x[flat:]) for x in (layer.padding, layer.stride, layer.dilation)),
        layer.groups,
    )
    weight = without_ones(layer.weight, 2, flat)

    # oneDNN packs for the sizes that it is told, and repacks in every call that needs another form.
    key = "onednn", str(settings), tuple(size.bit_length() for size in x.shape)
    packed = _kept(builder, weight, key, named(_pack_for_convolution, x.shape, settings))
    bias = layer.bias and builder.laid_out(layer.bias, (0,))
    shape = [size for dim, size in enumerate(layer.shape) if dim != 2 or not flat]
    like = dense(shape, x.dtype, order)
    out = builder.call(named(torch_libraries.convolution, settings), (x, packed, bias), like)
    return finished(builder, layer, with_ones(out, 2, flat))


def _pack_for_convolution(shape: Sizes, settings: Any, weight: Tensor) -> Tensor:
    require_finite(weight)
    return torch_libraries.pack_for_convolution(weight, shape, settings)


def _kept(builder: Builder, weight: Window, key: Hashable, pack: Call, nbytes: int = 0) -> Window:
    """A copy in a library's own form, which has no strides."""

    def emit(builder: Builder, weight: Window) -> Window:
        return builder.call(pack, [weight], dense((), weight.dtype))

    return builder.derived(weight, key, emit, nbytes or weight.nbytes())


def _product(builder: Builder, layer: Layer, by_mkl: bool) -> Window:
    """For a layer that is a matrix product. MKL's packing holds for one number of rows."""
    (rows,), columns = layer.sizes[2:], layer.columns
    x = builder.laid_out(permuted(layer.x, (4, 1)), (0, 1))
    weight = permuted(layer.weight, (0, 1))
    bias = layer.bias and builder.laid_out(layer.bias, (0,))
    if by_mkl:
        nbytes = torch_libraries.mkl_packed_bytes(weight.nbytes())
        pack, call = (
            named(torch_libraries.pack_for_mkl, rows),
            named(torch_libraries.mkl_linear, columns),
        )
        packed = _kept(builder, weight, ("mkl", rows), pack, nbytes)
    else:
        call = named(torch_libraries.linear)
        packed = _kept(builder, weight, "onednn", named(torch_libraries.pack_for_linear))
    out = builder.call(call, (x, packed, bias), dense((rows, columns), x.dtype))
    return finished(builder, layer, viewed(out, layer.shape, (0, 1, 0, 0, columns)))
