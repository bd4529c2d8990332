"""Every candidate of products and convolutions, forced, against torch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.operators.forcing import assert_same, check, each_candidate


def parameter(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape, dtype=dtype))


def shuffled(tensor, rng):
    """The same values in a random layout, perhaps with gaps."""
    order = rng.sample(range(tensor.dim()), tensor.dim()) if rng.random() < 0.4 else None
    if order is None:
        last = rng.random() < 0.5 and tensor.dim() > 2
        order = [0, *range(2, tensor.dim()), 1] if last else list(range(tensor.dim()))
    gap = int(rng.random() < 0.2)
    room = torch.empty([tensor.shape[d] + gap for d in order], dtype=tensor.dtype)
    room = room[tuple(slice(gap, None) for _ in order)]
    return room.permute([order.index(d) for d in range(tensor.dim())]).copy_(tensor)


def random_convolution(seed):
    rng = random.Random(seed)
    rank, kind = rng.choice([1, 2, 2, 2, 3]), rng.choice(["plain", "3x3", "3x3", "group", "depth"])
    groups = {"group": rng.choice([2, 3]), "depth": rng.choice([16, 19, 40])}.get(kind, 1)
    channels, columns = [1 if kind == "depth" else rng.choice([1, 3, 16, 21, 32, 48]) for _ in "io"]
    taps, stride, dilation = (
        [rng.choice(x) for _ in range(rank)] for x in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    if kind == "3x3":
        channels, taps[-2:], stride[-2:], dilation[-2:] = (
            max(channels, 16),
            *([n] * min(rank, 2) for n in (3, 1, 1)),
        )
    padding = [rng.randrange(3) for _ in taps]
    sizes = [
        d * (t - 1) + rng.randrange(1, 14 if rank < 3 else 6)
        for d, t in zip(dilation, taps, strict=True)
    ]
    transposed = rng.random() < 0.3
    extra = [rng.randrange(s) * transposed for s in stride]
    if transposed:
        sizes = [size + 4 for size in sizes]
    shape = (channels * groups, columns) if transposed else (columns * groups, channels)
    x = shuffled(torch.randn(rng.choice([1, 2, 3]), channels * groups, *sizes), rng)
    weight = nn.Parameter(shuffled(torch.randn(*shape, *taps), rng))
    bias = parameter(columns * groups) if rng.random() < 0.6 else None
    return x, weight, bias, stride, padding, dilation, transposed, extra, groups


def with_gradients(function, *args):
    leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]

    def run():
        out = function(*args)
        seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        return out, *torch.autograd.grad(out, leaves, seed.to(out.dtype))

    return run


def test_random_convolutions_with_steady_weights():
    ran = set()
    with torch.no_grad():
        for seed in range(120):
            args = random_convolution(seed)
            ran |= check(lambda args=args: torch.convolution(*args))
    names = {name.split(": ")[1].partition("(")[0] for name in ran if "convolution" in name}
    assert names >= {"winograd", "packed", "depthwise", "onednn", "relayout"}


def test_random_convolutions_with_gradients():
    ran = set()
    for seed in range(200, 280):
        x, *rest = random_convolution(seed)
        ran |= check(with_gradients(torch.convolution, x.requires_grad_(seed % 4 > 0), *rest))
    assert {"convolution_backward: apart", "convolution_backward: winograd"} <= ran


@pytest.mark.parametrize(
    ("channels", "columns", "side"), [(200, 80, 9), (16, 16, 70), (104, 144, 13), (1100, 16, 5)]
)
def test_convolutions_of_several_blocks(channels, columns, side):
    x, weight = torch.randn(2, channels, side, side + 1), parameter(columns, channels, 3, 3)
    ran = check(with_gradients(F.conv2d, x, weight, parameter(columns), 1, 1), tolerance=5e-5)
    assert {"convolution: winograd(4)", "convolution_backward: winograd"} <= ran


@pytest.mark.parametrize("transposed", [False, True])
def test_a_pointwise_convolution_as_a_product(transposed):
    args = torch.randn(2, 6, 5, 7), parameter(6, 6, 1, 1), parameter(6)
    ran = check(with_gradients(F.conv_transpose2d if transposed else F.conv2d, *args))
    assert "convolution: product" in ran


@pytest.mark.parametrize("odd", [float("nan"), float("inf")])
@pytest.mark.parametrize("groups", [1, 16])
def test_a_value_that_is_not_finite_is_neither_hidden_nor_spread(odd, groups):
    x, weight = torch.randn(1, 16, 12, 12), parameter(16, 16 // groups, 3, 3)
    x[0, 3, 5, 6] = odd
    run, declined = (
        with_gradients(F.conv2d, x.requires_grad_(), weight, None, 1, 1, 1, groups),
        set(),
    )
    want = run()
    for got, forcing in each_candidate(run):
        assert_same(got, want, forcing.ran)
        declined |= forcing.declined
    assert ("convolution_backward: winograd" in declined) == (groups == 1)
    assert not any(name.startswith("convolution: ") for name in declined)


def test_random_products():
    ran = set()
    for seed in range(60):
        rng = random.Random(seed)
        m, n, k = (
            rng.choice([1, 2, 5, 16, 37, 130, 1100][: 7 - (seed % 3 != i)]) for i in range(3)
        )
        left, right = (shuffled(torch.randn(shape), rng) for shape in [(m, k), (k, n)])
        left, right = (nn.Parameter(x) if rng.random() < 0.5 else x for x in (left, right))
        added = torch.randn(rng.choice([(n,), (1, n), (m, 1), (m, n), ()]))
        added[(0,) * added.dim()] = float("nan") if added.numel() > 4 else 1.0
        calls = [
            (torch.mm, left, right),
            (torch.addmm, added, left, right),
            # Torch takes GELU from 1 + erf, so its rounding errors are those of 1.
            (lambda *x: torch._addmm_activation(*x, use_gelu=True) + 1, added, left, right),
            (torch._addmm_activation, added, left, right),
        ]
        with torch.no_grad():
            ran |= check(lambda calls=calls: [function(*args) for function, *args in calls])
    names = ("mm", "addmm", "_addmm_activation")
    assert {f"{x}: {y}" for x in names for y in ("packed", "onednn")} <= ran
    assert any("mkl" in name for name in ran) == torch.backends.mkl.is_available()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_products_through_the_lowerings_of_einsum(dtype):
    x, y = torch.randn(20000, 3, 3, dtype=dtype), torch.randn(20000, 3, 3, dtype=dtype).mT
    assert any("bmm: einsum" in name for name in check(lambda: x @ y, searches=True))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
@pytest.mark.parametrize("bits", [(3, 3), (21, 22), (26, 26), (40, 5), (1, 63), (63, 63)])
def test_integer_products_are_exact_and_wrap_around(dtype, bits):
    for depth in (1, 700, 4097):
        left, right = (
            torch.randint(-(2**n), 2**n - 1, shape).to(dtype)
            for n, shape in zip(bits, [(2, 5, depth), (2, depth, 4)], strict=True)
        )
        left[0, 0], right[0, :, 0] = left.min(), right.min()
        left[0, 1], right[0, :, 1] = left.max(), right.max()
        ran = check(lambda left=left, right=right: [left @ right, left[0] @ right[0]])
        assert {"mm: float64", "bmm: float64"} <= ran
