"""Every candidate of products and convolutions in 16 bits, forced."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.targets.cpu.routines import pairs
from tests.marks import needs_compiler
from tests.operators.forcing import each_candidate
from tests.operators.table.test_layers import random_convolution, with_gradients

pytestmark = [
    needs_compiler,
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
]


def cast(args, dtype):
    def convert(x):
        made = torch.empty_strided(x.shape, x.stride(), dtype=dtype).copy_(x.detach())
        return (
            nn.Parameter(made) if type(x) is nn.Parameter else made.requires_grad_(x.requires_grad)
        )

    return [convert(x) if isinstance(x, torch.Tensor) else x for x in args]


def check(make, args, dtype):
    """`make` gives the run for some arguments. Returns the candidates that gave a result."""
    args, ran = cast(args, dtype), set()
    wanted, exact = make(*args)(), make(*cast(args, torch.float64))()
    for results, forcing in each_candidate(make(*args)):
        for got, want, right in zip(results, wanted, exact, strict=True):
            assert (got.dtype, got.stride()) == (want.dtype, want.stride()), forcing.ran
            rounding = torch.finfo(dtype).eps * right.norm()
            assert (got - right).norm() <= max((want - right).norm(), rounding), forcing.ran
        ran |= {name.split(": ")[1] for name in forcing.ran}
    return ran


def once(function):
    return lambda *args: torch.no_grad()(lambda: [function(*args)])


def test_random_convolutions(dtype):
    ran = set()
    for seed in range(50):
        ran |= check(once(torch.convolution), random_convolution(seed), dtype)
    wanted = {"winograd(4)", "packed", "depthwise", "widened"}
    assert ran >= wanted | ({"packed(16)"} if pairs.suit(dtype) else set())


@pytest.mark.parametrize("stride", [1, 2])
def test_pointwise_convolutions(dtype, stride):
    weight, bias = nn.Parameter(torch.randn(70, 33, 1, 1)), torch.randn(70)
    ran = check(once(F.conv2d), [torch.randn(2, 33, 9, 11), weight, bias, stride], dtype)
    assert ran >= {"in_place"} | ({"in_place(16)"} if pairs.suit(dtype) else set())


def test_gradients_of_convolutions(dtype):
    x, weight = (
        torch.randn(2, 16, 9, 9, requires_grad=True),
        nn.Parameter(torch.randn(24, 16, 3, 3)),
    )
    assert "widened" in check(lambda *args: with_gradients(F.conv2d, *args), [x, weight], dtype)


@pytest.mark.parametrize("rows", [1, 7, 90])
def test_products_in_both_orientations(dtype, rows):
    x, bias = torch.randn(rows, 131), torch.randn(75)
    wanted = {"in_place", "packed", "widened"}
    assert check(once(F.linear), [x, nn.Parameter(torch.randn(75, 131)), bias], dtype) >= wanted
    assert check(once(torch.addmm), [bias, x, nn.Parameter(torch.randn(131, 75))], dtype) >= wanted


def test_only_the_whole_sum_overflows(dtype):
    x, weight = torch.full((3, 8), 128.0, dtype=dtype), torch.full((8, 20), 128.0, dtype=dtype)
    added = torch.zeros(3, 20, dtype=dtype)
    added[1] = -65504
    weight[:, 10:] /= 2
    want = (added.double() + x.double() @ weight.double()).to(dtype)
    assert want[1, 10] == (0 if dtype == torch.bfloat16 else 32)
    for got, forcing in each_candidate(
        torch.no_grad()(lambda: added.addmm(x, nn.Parameter(weight)))
    ):
        assert torch.equal(got, want), forcing.ran
