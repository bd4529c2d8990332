"""Every candidate of the operators that are slow along the wrong axis, forced, against torch."""

import random

import pytest
import torch
import torch.nn.functional as F

from autolayout.operators.table import TABLE
from tests.operators.forcing import check
from tests.operators.table.test_layers import shuffled, with_gradients


def values(shape, rng, dtype=torch.float32):
    """With ties, both zeros, NaNs and infinities."""
    x = torch.randint(-3, 4, shape).to(dtype)
    for odd in (float("nan"), float("inf"), -float("inf"), -0.0) * dtype.is_floating_point:
        x[torch.rand(shape) < 0.02] = odd
    return shuffled(x, rng)


def operators_in(ran):
    return {name.partition(":")[0] for name in ran}


ALONG_AN_AXIS = {
    "argmax": torch.argmax,
    "argmin": lambda x, dim: x.argmin(dim, keepdim=True),
    "max.dim": torch.max,
    "min.dim": lambda x, dim: x.min(dim, keepdim=True),
    "cummax": torch.cummax,
    "cummin": torch.cummin,
    "cumsum": torch.cumsum,
    "cumprod": torch.cumprod,
    "logcumsumexp": lambda x, dim: x.double().logcumsumexp(dim),
    "sort.stable": lambda x, dim: x.sort(dim, descending=True),
    "topk": lambda x, dim: x.topk(1 + x.size(dim) // 3, dim),
    "kthvalue": lambda x, dim: x.kthvalue(1, dim),
    "median.dim": torch.median,
    "mode": lambda x, dim: x.nan_to_num().mode(dim, keepdim=True),
    "_softmax": lambda x, dim: x.float().softmax(dim),
    "_log_softmax": lambda x, dim: x.float().log_softmax(dim),
    "clone": lambda x, dim: [x.contiguous(), x.clone(), x.movedim(dim, 0).reshape(-1)],
}


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_along_each_axis(name):
    ran = set()
    for seed in range(24):
        rng = random.Random(seed)
        shape = [rng.choice([1, 3, 9, 17, 33]) for _ in range(rng.randrange(1, 5))]
        shape = [3, 4500] if seed == 0 else shape
        x = values(
            shape, rng, rng.choice([torch.float32, torch.float32, torch.float64, torch.int64])
        )
        dim = rng.randrange(-x.dim(), x.dim()) * (seed > 0)
        ran |= check(lambda x=x, dim=dim: ALONG_AN_AXIS[name](x, dim))
    strategies = {x.split(": ")[1].partition("(")[0] for x in ran if x.startswith(name + ":")}
    assert strategies == {strategy.name for strategy in TABLE[name].strategies}


def _batch_norm(x):
    mean, variance = torch.zeros(x.size(1)), torch.ones(x.size(1))
    return F.batch_norm(x, mean, variance, training=True) * variance.view(-1, 1, 1)


def _attention(x):
    heads = x.contiguous().transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads * 2, heads, is_causal=True)


_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
ON_IMAGES = {
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True) + x.sum(),
    "max_pool3d_with_indices": lambda x: F.max_pool3d(x.unflatten(1, (2, -1)), 2),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (3, 2)),
    "adaptive_max_pool3d": lambda x: F.adaptive_max_pool3d(x.unflatten(1, (2, -1)), 2),
    "avg_pool2d avg_pool2d_backward": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "avg_pool3d": lambda x: F.avg_pool3d(x.unflatten(1, (2, -1)), 2),
    "_adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x.unflatten(1, (2, -1)), 2),
    "upsample_nearest2d": lambda x: F.interpolate(x, scale_factor=2),
    "upsample_nearest3d": lambda x: F.interpolate(x.unflatten(1, (2, -1)), scale_factor=2),
    "upsample_bilinear2d": lambda x: F.interpolate(x, (13, 5), mode="bilinear"),
    "upsample_bicubic2d": lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
    "upsample_trilinear3d": lambda x: F.interpolate(x.unflatten(1, (2, -1)), 7, mode="trilinear"),
    "native_batch_norm native_batch_norm_backward": _batch_norm,
    "native_group_norm": lambda x: F.group_norm(x, 2),
    "native_layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "_softmax_backward_data": lambda x: x.softmax(1),
    "_log_softmax_backward_data": lambda x: x.log_softmax(2),
    f"{_ATTENTION} {_ATTENTION}_backward": _attention,
}


@pytest.mark.parametrize("names", ON_IMAGES)
def test_on_images_with_gradients(names):
    ran = set()
    for seed in range(12):
        rng = random.Random(seed)
        x = shuffled(torch.randn(rng.choice([1, 2]), rng.choice([4, 18]), 9, 11), rng)
        ran |= check(with_gradients(ON_IMAGES[names], x.requires_grad_()))
    assert operators_in(ran) >= set(names.split())


def test_nearest_pixels_stay_with_torch_where_the_ratio_is_inexact():
    x = torch.randn(1, 8, 14, 14)
    assert not check(lambda: F.interpolate(x, (46, 46)))


def _at(dim, index):
    return (slice(None),) * dim + (index,)


def _in_place(x, function):
    copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)
    function(copy)
    return copy


def _indexed_calls(x, dim, index, source):
    each = index.view(-1, *[1] * (x.dim() - 1 - dim)).expand_as(source)
    return [
        x.index_select(dim, index),
        x[_at(dim, index)],
        x[_at(dim, -1 - index)],
        x.index_add(dim, index, source),
        x.index_copy(dim, index, source),
        x.scatter_reduce(dim, each, source, "amax"),
        _in_place(x, lambda y: y.index_add_(dim, index, source)),
        _in_place(x, lambda y: y.index_copy_(dim, index, source)),
        _in_place(x, lambda y: y.index_put_([index], source, True)) if dim == 0 else None,
        _in_place(x, lambda y: y.__setitem__(_at(dim, torch.arange(2)), source.narrow(dim, 0, 2))),
    ]


def test_indexing_and_scattering():
    ran = set()
    for seed in range(16):
        rng = random.Random(seed)
        shape = [rng.choice([2, 5, 18]) for _ in range(rng.randrange(2, 4))]
        dim, x = rng.randrange(len(shape)), values(shape, rng)
        index = torch.randint(shape[dim], (7,))
        source = values([7 if d == dim else n for d, n in enumerate(shape)], rng)
        ran |= check(lambda args=(x, dim, index, source): _indexed_calls(*args))
    wanted = {name for name in TABLE if name.startswith(("index", "_index", "scatter"))}
    assert operators_in(ran) >= wanted
