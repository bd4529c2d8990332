"""Layers, with what is folded and fused into them, by each method."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.graph import runs
from tests.graph.forcing import COMPILED, FEW, UNCOMPILED, Net, batch_norm, check, forced
from tests.marks import needs_compiler

EVERY = UNCOMPILED + COMPILED


@needs_compiler
def test_a_residual_block_is_two_layers_by_any_method():
    def block(m, x):
        out = m.second_norm(m.second(F.relu(m.first_norm(m.first(x)), inplace=True)))
        out += x
        return out.relu_()

    convolutions = {name: nn.Conv2d(32, 32, 3, padding=1) for name in ("first", "second")}
    net = Net(block, first_norm=batch_norm(32), second_norm=batch_norm(32), **convolutions)
    found = check(net, torch.randn(2, 32, 13, 11), ways=EVERY, unsuited=["mkl"])
    assert found.fused == ["conv2d + batch_norm + relu", "conv2d + batch_norm + add + relu"]
    assert found.methods == {"captured", "torch", "onednn", "packed", "winograd"}
    assert not found.left


CONVOLUTIONS = {
    "stem": (lambda: nn.Conv2d(3, 24, 7, 2, 3), (2, 3, 21, 18)),
    "pointwise": (lambda: nn.Conv2d(20, 70, 1, bias=False), (1, 20, 5, 7)),
    "dilated": (lambda: nn.Conv2d(16, 9, 3, padding="same", dilation=2), (1, 16, 9, 9)),
    "grouped": (lambda: nn.Conv2d(24, 36, 3, 2, 1, groups=3), (2, 24, 8, 9)),
    **{
        f"depthwise of {taps} by {stride}": (
            functools.partial(nn.Conv2d, 20, 20, taps, stride, taps // 2 + 1, groups=20),
            (1, 20, 5, 53),
        )
        for taps, stride in [(3, 1), (3, 2), (5, 1), (7, 1), (4, 3)]
    },
    "depthwise": (lambda: nn.Conv2d(40, 40, 5, 2, 2, groups=40), (2, 40, 11, 12)),
    "line": (lambda: nn.Conv1d(1, 17, 10, 5), (2, 1, 203)),
    "volume": (lambda: nn.Conv3d(5, 18, (3, 1, 2), padding=(1, 0, 1)), (1, 5, 4, 5, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(18, 12, 3, 2, 1, 1, groups=2), (2, 18, 5, 4)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_batch_norm_is_folded_into_any_convolution(name):
    make, shape = CONVOLUTIONS[name]
    layer, kind = make(), getattr(nn, f"BatchNorm{len(shape) - 2}d")
    net = nn.Sequential(layer, batch_norm(layer.out_channels, kind), nn.SiLU()).eval()
    unsuited = ["mkl", "winograd", *["onednn"] * layer.transposed]
    (fused,) = check(net, torch.randn(shape), ways=EVERY, unsuited=unsuited).fused
    assert fused.endswith("batch_norm + silu")


ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-0.3, 0.2), nn.LeakyReLU(0.2), nn.GELU()),
    *(nn.GELU("tanh"), nn.SiLU(inplace=True), nn.Hardswish(), nn.Sigmoid()),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_is_fused_and_neither_hides_nor_spreads_a_nan(activation):
    x = 3 * torch.randn(2, 7, 20)
    x[1, 3, 4] = torch.nan
    found = check(nn.Sequential(nn.Linear(20, 83), activation), x)
    assert len(found.fused[0].split(" + ")) == 2


@needs_compiler
def test_winograd_keeps_a_call_with_an_infinity():
    x = torch.randn(1, 32, 12, 12)
    x[0, 0, 5, 5] = torch.inf
    check(nn.Conv2d(32, 32, 3, padding=1), x, ways=[("winograd", 4, True)])


def test_projections_of_one_input_are_one_product():
    def attend(m, x, mask):
        q, k, v = (each(x).unflatten(-1, (4, 16)).transpose(1, 2) for each in (m.q, m.k, m.v))
        mixed = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return m.norm(x + m.out(mixed))

    net = Net(attend, norm=nn.LayerNorm(64), **{x: nn.Linear(64, 64) for x in (*"qkv", "out")})
    mask = torch.rand(2, 1, 1, 19) > 0.3
    found = check(
        net, torch.randn(2, 19, 64), mask, ways=EVERY, dynamic=True, unsuited=["winograd"]
    )
    assert found.fused == ["3 projections", "linear + add"]
    assert not found.left


def test_a_product_with_a_parameter_is_a_layer():
    def project(m, x):
        return torch.addmm(m.bias, x, m.weight) @ m.weight.T

    net = Net(project, weight=torch.randn(24, 50), bias=torch.randn(50))
    assert check(net, torch.randn(9, 24)).fused == ["addmm", "matmul"]


def test_a_value_with_a_second_reader_is_not_fused_away():
    net = Net(lambda m, x: ((y := m.layer(x)).relu(), y), layer=nn.Linear(8, 20))
    assert check(net, torch.randn(3, 8)).fused == ["linear"]


def test_a_residual_may_be_broadcast():
    net = Net(
        lambda m, x: m.layer(x) + m.row, layer=nn.Conv2d(8, 20, 1), row=torch.randn(1, 20, 1, 6)
    )
    assert check(net, torch.randn(3, 8, 5, 6)).fused == ["conv2d + add"]


def test_weight_norm_is_folded_once():
    net = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 16, 3)).eval()
    x = torch.randn(1, 8, 30)
    (program, _) = check(net, x).programs
    assert (
        program.methods == ["onednn"]
        and sum(x.nbytes for x in program.program.packed) == 16 * 8 * 3 * 4
    )


@pytest.mark.parametrize("pad", [(0, 0, 0, 0), (1, 1, 2, 2), (0, 1, 0, 1), (2, 0, 1, 3), (-1, 1)])
@pytest.mark.parametrize("channels, groups", [(3, 1), (32, 1), (32, 32)])
def test_a_convolution_may_follow_padding(pad, channels, groups):
    net = Net(
        lambda m, x: m.layer(F.pad(x, pad)), layer=nn.Conv2d(channels, 32, 3, 2, groups=groups)
    )
    found = check(net, torch.randn(2, channels, 10, 19), ways=[*FEW, ("captured", 0, True)])
    assert found.fused == ["conv2d" if min(pad) < 0 else "pad + conv2d"]


@needs_compiler
@pytest.mark.parametrize("floats", [300, 20_000, 60_000])
@pytest.mark.parametrize(
    "middle, pad",
    [
        ({"kernel_size": 3, "padding": 1}, (0, 0)),
        ({"kernel_size": 3, "stride": 2}, (0, 1, 0, 1)),
        ({"kernel_size": 5, "padding": 4, "dilation": 2}, (0, 0)),
        ({"kernel_size": 1, "padding": 9}, (0, 0, 0, 8)),
    ],
)
def test_bands_give_the_bits_of_whole_layers(middle, pad, floats, monkeypatch):
    def block(m, x):
        out = m.middle(F.pad(m.expand(x).relu(), pad)).relu()
        return m.project(out) + m.shift

    layers = {"expand": nn.Conv2d(3, 32, 3, padding=1), "project": nn.Conv2d(32, 24, 1)}
    middle = nn.Conv2d(32, 32, groups=32, **middle)
    net, x = (
        Net(block, middle=middle, shift=torch.randn(24, 1, 1), **layers),
        torch.randn(5, 3, 29, 23),
    )
    results, launches = [], []
    for cached in (1 << 30, floats):
        monkeypatch.setattr(runs, "band_floats", lambda cached=cached: cached)
        with forced() as ran:
            results.append(torch.compile(net, backend="autolayout")(x))
        launches.append(len(ran[0].program.operations))
    torch.testing.assert_close(results[0], net(x))
    assert torch.equal(*results) and launches[1] > launches[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_weight_that_is_widened_from_half_precision_takes_any_method(dtype):
    square, matrix = torch.randn(16, 16, 3, 3, dtype=dtype), torch.randn(20, 9, dtype=dtype)
    convolve = Net(lambda m, x: F.conv2d(x, m.weight.float()), weight=square)
    multiply = Net(lambda m, x: F.linear(x, m.weight.float()), weight=matrix)
    x = torch.randn(2, 16, 8, 9)
    assert check(convolve, x, ways=EVERY, unsuited=["mkl"]).fused == ["conv2d"]
    assert check(multiply, x, ways=EVERY, unsuited=["winograd"]).fused == ["linear"]


def test_a_grouped_weight_whose_dimension_of_size_one_has_an_odd_stride():
    weight = torch.randn(6, 3, 7, 1).permute(0, 2, 3, 1)
    net = Net(lambda m, x: F.conv2d(x, m.weight, padding=1, groups=2), weight=weight)
    check(net, torch.randn(2, 14, 5, 5), ways=EVERY, unsuited=["mkl", "winograd"])
