"""Calls for each row of the operators' table, in the layouts for which its strategies are meant.

`CASES[row][name]()` makes the call, among others perhaps. It runs without gradients, so its
parameters are steady weights, unless it says otherwise.
"""

from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, randn

CASES = defaultdict(dict)


def add(rows, function, inputs):
    """Gives each of `rows` a case for each of `inputs`, which make the function's arguments."""
    for name, make in inputs.items():
        for row in rows.split():
            CASES[row][name] = lambda make=make: function(*make())


def trained(function):
    """With a backward pass, whose gradient has the strides of the result."""

    @torch.enable_grad()
    def run(x, *rest):
        out = function(x.requires_grad_(), *rest)
        out.backward(torch.randn_like(out))

    return run


def weight(*shape, dtype=torch.float32):
    return nn.Parameter(randn(shape, dtype=dtype))


def last(*shape):
    """With the channels last."""
    return randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


# Convolutions. The settings are the stride, the padding, the dilation and the groups.


def convolve(x, kernel, *settings):
    function = getattr(F, f"conv{x.dim() - 2}d")
    return function(x, kernel, weight(len(kernel), dtype=x.dtype), *settings)


_CONVOLUTIONS = {
    "3x3 of 64 at 56": lambda: (randn(4, 64, 56, 56), weight(64, 64, 3, 3), 1, 1),
    "3x3 of 256 at 14": lambda: (last(4, 256, 14, 14), weight(256, 256, 3, 3), 1, 1),
    "3x3 with stride 2": lambda: (randn(4, 64, 56, 56), weight(128, 64, 3, 3), 2, 1),
    "7x7 stem": lambda: (randn(2, 3, 224, 224), weight(64, 3, 7, 7), 2, 3),
    "1x1": lambda: (randn(4, 64, 56, 56), weight(256, 64, 1, 1)),
    "float16": lambda: (randn(1, 32, 20, 20).half(), weight(32, 32, 3, 3, dtype=torch.half), 1, 1),
    "depthwise": lambda: (randn(4, 144, 56, 56), weight(144, 1, 3, 3), 1, 1, 1, 144),
}
add(
    "convolution",
    convolve,
    _CONVOLUTIONS
    | {
        "3x3 of 512 at 7": lambda: (randn(1, 512, 7, 7), weight(512, 512, 3, 3), 1, 1),
        "1x1 to few channels": lambda: (randn(1, 64, 256, 256), weight(3, 64, 1, 1)),
        "depthwise 7x7": lambda: (last(2, 96, 56, 56), weight(96, 1, 7, 7), 1, 3, 1, 96),
        "grouped": lambda: (last(2, 256, 28, 28), weight(256, 8, 3, 3), 1, 1, 1, 32),
        "audio": lambda: (randn(1, 256, 2000), weight(256, 256, 3), 2),
        "long filter": lambda: (randn(1, 1, 48_000), weight(1, 1, 3000)),
        "volume": lambda: (randn(1, 16, 24, 32, 32), weight(32, 16, 3, 3, 3), 1, 1),
        "float64": lambda: (last(2, 32, 32, 32).double(), weight(32, 32, 3, 3).double(), 1, 1),
    },
)
add(
    "convolution",
    F.conv_transpose2d,
    {
        "transposed": lambda: (randn(2, 128, 32, 32), weight(128, 64, 2, 2), None, 2),
    },
)
add("convolution_backward", trained(convolve), _CONVOLUTIONS)
add(
    "convolution_backward",
    torch.enable_grad()(lambda *x: convolve(*x).square().sum().backward()),
    {
        "only the weight's": lambda: (randn(8, 64, 28, 28), weight(64, 64, 3, 3), 1, 1),
    },
)

# Products of rows with a weight that has a row for each column of the result.

_PRODUCTS = {
    "1 row": lambda: (randn(1, 768), weight(3072, 768)),
    "16 rows": lambda: (randn(16, 768), weight(3072, 768)),
    "256 rows": lambda: (randn(256, 768), weight(768, 768)),
    "8 rows, GPT-2's layout": lambda: (randn(8, 768), weight(768, 2304).T),
    "float64 weight": lambda: (randn(16, 768).double(), weight(768, 768, dtype=torch.float64)),
    "bfloat16 weight": lambda: (randn(4, 768).bfloat16(), weight(768, 768, dtype=torch.bfloat16).T),
    "float16, trained": lambda: (randn(64, 512).half(), randn(512, 512).half()),
    "tall and thin": lambda: (randn(200_000, 3), randn(3, 3)),
    "long sums": lambda: (randn(100_000, 8).T, randn(100_000, 8).T),
}
add("mm", lambda x, w: x @ w.T, _PRODUCTS)
add("addmm", lambda x, w: torch.addmm(x.new_ones(len(w)), x, w.T), _PRODUCTS)
add(
    "_addmm_activation", lambda x, w: torch._addmm_activation(x.new_ones(len(w)), x, w.T), _PRODUCTS
)
add("mm", torch.mm, {"int64": lambda: torch.randint(-1000, 1000, (2, 300, 300))})
_BATCHES = {
    "3x3 matrices": lambda: randn(2, 50_000, 3, 3),
    "float16": lambda: randn(2, 8, 96, 96).half(),
    "attention scores": lambda: (randn(24, 128, 64), randn(24, 128, 64).mT),
    "int64": lambda: torch.randint(-1000, 1000, (2, 8, 128, 128)),
}
add("bmm", torch.bmm, _BATCHES)

# Attention on heads that are views of one projection.

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_PROJECTIONS = {
    f"{length} tokens": lambda shape=(batch, length, 3, heads, 64): [randn(shape)]
    for batch, length, heads in [(4, 128, 12), (1, 512, 16), (1, 1500, 6)]
}


def attend(projected):
    return F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4))


add(_ATTENTION, attend, _PROJECTIONS)
add(f"{_ATTENTION}_backward", trained(attend), _PROJECTIONS)

# Copies into another order.

_PERMUTED = {
    "transposed matrix": lambda: [randn(1024, 1024).T],
    "channels last to first": lambda: [last(8, 64, 56, 56)],
    "heads": lambda: [randn(8, 12, 128, 64).transpose(1, 2)],
    "reversed axes": lambda: [randn(32, 32, 32, 32).permute(3, 2, 1, 0)],
}
add("clone", torch.Tensor.contiguous, _PERMUTED)

# Along an axis that is not the innermost.

_AXES = {
    "down a matrix": lambda: (randn(1024, 1024), 0),
    "over 21 classes": lambda: (randn(2, 21, 128, 128), 1),
    "along a transposed row": lambda: (randn(1024, 256).T, 1),
    "down 4 long columns": lambda: (randn(65536, 4), 0),
}
_ALONG_AN_AXIS = {
    "argmax": torch.argmax,
    "argmin": torch.argmin,
    "max.dim": torch.max,
    "min.dim": torch.min,
    "cummax": torch.cummax,
    "cummin": torch.cummin,
    "cumsum": torch.cumsum,
    "cumprod": lambda x, dim: (1 + x / 100).cumprod(dim),
    "logcumsumexp": torch.logcumsumexp,
    "sort.stable": torch.sort,
    "topk": lambda x, dim: x.topk(5, dim),
    "kthvalue": lambda x, dim: x.kthvalue(5, dim),
    "median.dim": torch.median,
    "mode": lambda x, dim: x.round().mode(dim),
    "_softmax": torch.softmax,
    "_log_softmax": torch.log_softmax,
}
for _row, _function in _ALONG_AN_AXIS.items():
    add(_row, _function, _AXES)
# The strategy `across` has no kernel for half precision, which leaves the others a chance.
_HALVES = {"down a bfloat16 matrix": lambda: (randn(1024, 1024).bfloat16(), 0)}
for _row in ("argmax", "argmin", "cummax", "cummin"):
    add(_row, _ALONG_AN_AXIS[_row], _HALVES)


@torch.enable_grad()
def with_transposed_gradient(function, x, dim):
    function(x.requires_grad_(), dim).backward(torch.randn_like(x.mT.contiguous()).mT)


for _row in ("_softmax", "_log_softmax"):
    _function, _row = _ALONG_AN_AXIS[_row], f"{_row}_backward_data"
    add(_row, trained(_function), _AXES)
    _inputs = {"transposed gradient": lambda: (randn(1024, 512), 1)}
    add(_row, partial(with_transposed_gradient, _function), _inputs)

# Reads and writes at a list of indices along one axis.


def indexed(x, dim, count):
    """A tensor, an axis, indices along it, and a contiguous source of as many slices."""
    shape = [count if d == dim else size for d, size in enumerate(x.shape)]
    return x, dim, torch.randint(x.size(dim), (count,)), randn(shape)


def scatter_maxima(x, dim, index, source):
    each = index.view(-1, *[1] * (source.dim() - 1 - dim)).expand_as(source)
    return x.scatter_reduce(dim, each.contiguous(), source, "amax")


def put(x, dim, index, source):
    return torch.ops.aten.index_put_(x, [*[None] * dim, index], source, True)


_INDEXED = {
    "rows": lambda: indexed(randn(4096, 128), 0, 8192),
    "rows of 1024": lambda: indexed(randn(1024, 1024), 0, 1024),
    "columns": lambda: indexed(randn(128, 4096), 1, 8192),
    "rows of a transpose": lambda: indexed(randn(96, 8000).T, 0, 8192),
    "points of a batch": lambda: indexed(randn(16, 4096, 3), 1, 8192),
}
_TABLES = {"transposed embedding": lambda: indexed(weight(96, 30000).T, 0, 8192)}
add("index_select", lambda x, dim, index, _: x.index_select(dim, index), _INDEXED | _TABLES)
add("index.Tensor", lambda x, dim, i, _: x[(slice(None),) * dim + (i,)], _INDEXED | _TABLES)
add("_index_put_impl_", put, _INDEXED)
for _name in ("index_add", "index_add_", "index_copy", "index_copy_"):
    add(_name, getattr(torch.Tensor, _name), _INDEXED)
add("scatter_reduce.two", scatter_maxima, _INDEXED)

# Pooling, interpolation and norms, each with the channels first and last.


def layouts(*shape):
    """Also with 3 channels, which fill no register, and twice the width and height."""
    few = (shape[0], 3, *shape[2:-2], 2 * shape[-2], 2 * shape[-1])
    return {
        "channels first": lambda: [randn(shape)],
        "channels last": lambda: [last(*shape)],
        "3 channels last": lambda: [last(*few)],
    }


_IMAGES, _VOLUMES = layouts(4, 64, 56, 56), layouts(1, 32, 16, 32, 32)
_INCEPTION = {"3x3 with stride 1": lambda: [randn(4, 192, 35, 35)]}
add("max_pool2d_with_indices", nn.MaxPool2d(3, 2, 1), _IMAGES)
add("avg_pool2d avg_pool2d_backward", trained(nn.AvgPool2d(3, 1, 1)), _INCEPTION)
add("max_pool3d_with_indices", nn.MaxPool3d(2), _VOLUMES)
add("adaptive_max_pool2d", nn.AdaptiveMaxPool2d(7), _IMAGES)
add("adaptive_max_pool3d", nn.AdaptiveMaxPool3d(4), _VOLUMES)
add("avg_pool2d avg_pool2d_backward", trained(nn.AvgPool2d(2)), _IMAGES)
add("avg_pool3d", nn.AvgPool3d(2), _VOLUMES)
add("_adaptive_avg_pool3d", nn.AdaptiveAvgPool3d(4), _VOLUMES)

_IMAGES_TO_ENLARGE, _VOLUMES_TO_ENLARGE = layouts(2, 64, 40, 40), layouts(1, 16, 12, 24, 24)
for _kind in ("nearest2d", "nearest3d", "bilinear2d", "bicubic2d", "trilinear3d"):
    _function = partial(F.interpolate, scale_factor=2, mode=_kind[:-2])
    _inputs = _IMAGES_TO_ENLARGE if "2d" in _kind else _VOLUMES_TO_ENLARGE
    add(f"upsample_{_kind}", _function, _inputs)
    if _kind != "nearest2d":
        add(f"upsample_{_kind}_backward", trained(_function), _inputs)


def batch_norm(x):
    return nn.BatchNorm2d(x.size(1))(x)


_STRIDED = _IMAGES | {"transposed image": lambda: [randn(4, 64, 56, 56).mT]}
add("native_batch_norm native_batch_norm_backward", trained(batch_norm), _STRIDED)
add("native_group_norm", lambda x: F.group_norm(x, min(x.size(1), 32)), _STRIDED)
add("native_layer_norm", lambda x: F.layer_norm(x.movedim(1, -1), x.shape[1:2]), _STRIDED)


_MEMBERS = {
    "one end token": lambda: [torch.arange(50000), torch.tensor([2])],
    "suppressed tokens": lambda: [torch.arange(50000), torch.randint(50000, (90,))],
}
add("isin.Tensor_Tensor", torch.isin, _MEMBERS)

_WINDOWS = {
    "patches of an image": lambda: [randn(4, 32, 56, 56), 3, 1, 1],
    "frames of a sound": lambda: [randn(8, 2, 1, 48000), (1, 400), 1, 0, (1, 160)],
}
add("im2col", F.unfold, _WINDOWS)
