"""Each operator of a nest, on data of all kinds."""

import itertools
import math

import pytest
import torch

from tests.data_kinds import KINDS, assert_same_elements, in_float64, like, sum_of_terms
from tests.graph.fused.checking import fused

REALS = torch.float32, torch.float64


def specials(dtype):
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny / 8, limits.tiny, 1e-9, 0.3, 0.5, 1, 1.5, 2.5, 7, 88.5, 1e9, math.inf]
    sizes += [1 / limits.eps - 0.5, 1 / limits.eps + 1, limits.max / 4]
    return torch.tensor([*sizes, *(-x * 1.0 for x in sizes), math.nan], dtype=dtype)


def pairs(dtype):
    """Data of each kind, and each pair of special values, in one shape."""
    grid = torch.cartesian_prod(specials(dtype), specials(dtype)).T.contiguous()
    yield "specials", *grid
    yield from ((kind, like(grid[0], kind), like(grid[0], kind, 1)) for kind in KINDS)


def exact_operators(x, y):
    return [
        *(x + y, x - y, x * y, x / y, -x, x.abs(), x.reciprocal(), 3 / x, 1 - x, x / 3, x**2, x**3),
        *(x**-2, x.square(), x.floor(), x.ceil(), x.trunc(), x.round(), x.sign(), x.relu()),
        *(x < y, x <= y, x > 0.1, x >= y, x == y, x != y, ~(x < y) & (x > 0) | (y > 1)),
        *(torch.where(x < y, x, 2.0), x.where(x < y, y), x.masked_fill(y > 0, -1), (x > y) * x),
        *(x.clamp(-1, 2), x.clamp(min=0.5), x.clamp_max(0.3), (x > 0).to(x.dtype)),
        x * x - y * y,  # A fused product and sum would not give 0 for equal values.
    ]


def rounded_operators(x, y):
    names = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan tanh erf erfc sqrt rsqrt"
    return [
        *(getattr(torch, name)(x) for name in names.split()),
        *(x.clamp(-80, 80).sinh(), x.clamp(-80, 80).cosh(), x.sigmoid(), x.atan2(y), x.hypot(y)),
        *(
            x**y,
            2**x,
            x**0.5,
            x**-0.5,
            x**0.375,
            x**1.5,
            x**2.5,
            x**4,
            x**7,
            x**0,
            x**-3,
            x**-1.5,
            x**-6,
            torch.div(1e-10, x),
        ),
    ]


@pytest.mark.parametrize("dtype", REALS)
def test_arithmetic_has_the_bits_of_torchs(dtype):
    with fused(exact_operators) as graph:
        for kind, x, y in pairs(dtype):
            graph.check(x, y, label=kind)
    assert graph.calls_of_torch() == 0 or not graph.nests()


@pytest.mark.parametrize("dtype", REALS)
def test_functions_are_right_to_their_rounding(dtype):
    with fused(rounded_operators) as graph:
        for kind, x, y in pairs(dtype):
            graph.check(x, y, roundings=4, label=kind)
    assert graph.calls_of_torch() == 0 or not graph.nests()


@pytest.mark.parametrize("dtype", REALS)
def test_operators_that_torch_rounds_in_two_ways(dtype):
    """Its kernels for whole registers and for their rest differ in zeros' signs, or fuse."""

    def function(x, y):
        return x.maximum(y), torch.min(x, y), x % 1.5, x.fmod(-0.7), x.addcmul(x, y, value=0.5)

    with fused(function) as graph:
        for kind in KINDS:
            x, y = (like(torch.empty(99, dtype=dtype), kind, seed) for seed in (0, 1))
            graph.check(x, y, roundings=2, scaled=True, label=kind)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_operators(dtype):
    def function(z, w, x):
        return [
            *(z + w, z - x, z * w, z / w, z * x, z / 3, 2j * z, 1 / z, -z, z**2, z.conj() * w),
            *(z.abs(), z.angle(), z.real * z.imag, torch.complex(x, -x), torch.where(x > 0, z, w)),
            *(torch.polar(x, x), torch.exp(1j * x), z.exp()),
        ]

    with fused(function) as graph:
        for kind in KINDS:
            z, w = (like(torch.empty(64, dtype=dtype), kind, seed) for seed in (0, 1))
            graph.check(z, w, like(z.real.contiguous(), kind, 2), roundings=6, label=kind)
    assert graph.calls_of_torch() == 0 or not graph.nests()


def test_a_complex_exponential_has_the_special_cases_of_c():
    values = [0.0, 1.0, -2.0, 709.9, math.inf, -math.inf, math.nan]
    z = torch.tensor(
        [complex(*x) for x in itertools.product(values, repeat=2)], dtype=torch.cdouble
    )
    with fused(lambda z: torch.view_as_real(z.exp()) * 1) as graph:
        got, want = graph.function(z), graph.plain(z)
    assert_same_elements(got, want, roundings=4)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64])
def test_other_dtypes_are_converted_as_they_are_loaded(dtype):
    def function(x, y, k, scale):
        return x * k + k[:, :1], (y * k * 0.1 + x).float() * scale, k.T / 3 + 1

    k = torch.randint(-100, 2**40, (19, 19)).to(dtype)
    with fused(function) as graph:
        x = torch.randn(19, 19, dtype=torch.float64)
        graph.check(x, x.float(), k, torch.tensor(1e-3, dtype=torch.float64))


REDUCTIONS = [
    lambda x, y: (x * y).sum(),
    lambda x, y: (x * y).sum(0),
    lambda x, y: (x * y).sum(-1, keepdim=True) + y,
    lambda x, y: ((x * y).mean((0, 2)), (x * x).sum(dim=(0, 2))),
    lambda x, y: (x[:, 0] * y[:, 0]) @ y[0, 0],
    lambda x, y: torch.einsum("abc,abk->ak", x + y, y[..., :2]),
]


@pytest.mark.parametrize("function", REDUCTIONS)
def test_sums_are_right_to_the_rounding_of_their_terms(function):
    with fused(function, dynamic=True) as graph:
        for shape in [(1100, 3, 37), (20, 3, 2500)]:
            for kind in KINDS:
                x, y = (like(torch.empty(shape), kind, seed) for seed in (0, 1))
                judge = {"terms": sum_of_terms(function, x, y), "exact": in_float64(function, x, y)}
                if kind != "fill_value":  # Its squares overflow in one order and cancel in another.
                    assert_same_elements(graph.function(x, y), function(x, y), **judge, label=kind)
    assert len(graph.programs) == 2 * (len(KINDS) - 1)


def test_a_long_sum_of_one_sign_does_not_drift():
    x = torch.full((3_000_000, 2), 0.1)
    with fused(lambda x: ((x * x).sum(), (x * x).sum(0))) as graph:
        whole, columns = graph.function(x)
    exact = float(x[0, 0] * x[0, 0]) * len(x)
    assert abs(whole / exact - 2) < 2e-6 and (columns / exact - 1).abs().max() < 1e-6


def test_a_sum_has_the_same_bits_on_any_number_of_threads():
    x, threads = torch.randn(700, 900), torch.get_num_threads()
    with fused(lambda x: (x * x).sum()) as graph:
        first = graph.function(x)
        try:
            torch.set_num_threads(1)
            assert torch.equal(graph.function(x), first)
        finally:
            torch.set_num_threads(threads)


def test_extremes_keep_a_nan():
    def function(x):
        y = x * 2
        return y.max(), y.amin(0), y.amax(-1), y[:, :3].amax(1), y.norm(dim=1) > 0

    with fused(function) as graph:
        for kind in ("noise", "negative", "positive", "nan", "infinite", "masked"):
            graph.check(like(torch.empty(43, 21), kind), label=kind)
