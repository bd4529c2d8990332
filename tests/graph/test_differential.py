"""Each method is bound on noise, and then compared element by element on data of other kinds."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.data_kinds import FINITE_KINDS, KINDS, assert_same_elements, like
from tests.graph.forcing import COMPILED, FEW, UNCOMPILED, Net, batch_norm, forced, launched
from tests.marks import needs_compiler

pytestmark = needs_compiler

PACKED = [("packed", 0, True)]


def compare(model, cases, terms=None, ways=PACKED, roundings=16, **options):
    """`cases` has the arguments by their labels. `terms` takes the model and those in float64.

    Returns the labels of the cases that the program of every way has computed itself.
    """
    torch.compiler.reset()
    compiled = torch.compile(model, backend="autolayout", dynamic=False)
    wide, computed = copy.deepcopy(model).double(), set(cases)
    for way in ways:
        with forced(*way) as ran:
            for label, args in cases.items():
                ran.clear()
                got, doubles = compiled(*args), [x.double() for x in args]
                computed -= set() if ran else {label}
                assert_same_elements(
                    got,
                    model(*args),
                    exact=wide(*doubles),
                    terms=terms and terms(wide, *doubles),
                    roundings=128 if way[0] == "winograd" else roundings,
                    label=f"{label} by {way}",
                    **options,
                )
    return computed


def of_each_kind(*shape, kinds=KINDS):
    return {kind: [like(torch.empty(shape), kind)] for kind in kinds}


def size_of(x):
    return x.abs().nan_to_num(0, 0)


def on_sizes(model, x):
    """The terms of a model that multiplies and adds, and whose activations do not amplify."""
    sizes = copy.deepcopy(model)
    for name, tensor in sizes.state_dict().items():
        tensor.copy_(size_of(tensor) * (-1 if name.endswith("running_mean") else 1))
    return sizes(size_of(x))


def after(function):
    """A graph has work only if it has a layer. This one's result is dropped."""
    return Net(lambda m, *args: (function(*args), m.layer(m.row))[0], **_layer())


def _layer():
    return {"layer": nn.Linear(4, 4), "row": torch.ones(1, 4)}


def residual_block():
    def block(m, x):
        return F.relu(m.norm(m.layer(x)) + x)

    return Net(block, layer=nn.Conv2d(32, 32, 3, padding=1), norm=batch_norm(32))


LAYERS = {
    "residual": (residual_block, (1, 32, 13, 14), UNCOMPILED + COMPILED),
    "bare": (lambda: nn.Conv2d(32, 20, 3, padding=1, bias=False), (1, 32, 13, 14), COMPILED),
    "depthwise": (
        lambda: nn.Sequential(nn.Conv2d(20, 20, 3, 1, 1, groups=20), batch_norm(20)),
        (1, 20, 9, 8),
        FEW,
    ),
    "groups": (
        lambda: nn.Sequential(nn.Conv2d(60, 72, 3, padding=1, groups=3), batch_norm(72)),
        (2, 60, 9, 10),
        COMPILED,
    ),
    "few terms": (lambda: nn.Linear(37, 21), (2, 37), [("in_place", 0, True)]),
    "two norms": (
        lambda: nn.Sequential(nn.Linear(1100, 20), *(batch_norm(20, nn.BatchNorm1d) for _ in "ab")),
        (5, 1100),
        FEW,
    ),
    "upwards": (lambda: nn.ConvTranspose2d(20, 20, 3, 2), (1, 20, 6, 7), FEW),
    "after padding": (
        lambda: nn.Sequential(nn.ZeroPad2d((1, 1, 2, 2)), nn.Conv2d(16, 16, 3)),
        (1, 16, 8, 9),
        UNCOMPILED + COMPILED,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, shape, ways = LAYERS[name]
    assert compare(make().eval(), of_each_kind(*shape), on_sizes, ways) == set(KINDS)


@pytest.mark.parametrize("odd", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["residual", "depthwise", "groups", "upwards", "after padding"])
def test_a_weight_that_is_not_finite_lands_where_torch_puts_it(name, odd):
    make, shape, ways = LAYERS[name]
    model = make().eval()
    next(x for x in model.parameters() if x.dim() == 4).data[-3, 0, 0, 0] = odd
    compare(model, of_each_kind(*shape, kinds=["noise", "patch"]), on_sizes, ways)


def test_projections_are_joined_whether_or_not_a_norm_follows():
    parts = {"first": nn.Linear(9, 20), "second": nn.Linear(9, 7, bias=False)}
    parts |= {"third": nn.Linear(9, 5), "norm": batch_norm(7, nn.BatchNorm1d)}
    net = Net(lambda m, x: torch.cat([m.first(x), m.norm(m.second(x)), m.third(x)], 1), **parts)
    assert compare(net, of_each_kind(6, 9), on_sizes, FEW) == set(KINDS)


def test_batch_norm_is_no_part_of_the_weight():
    """Each factor is a normal number, and so is the result, but a folded weight would be zero."""
    net = residual_block()
    net.function = lambda m, x: m.norm(m.layer(x))
    net.layer.weight.data *= 1e-25
    net.norm.weight.data *= 1e-25
    for vector in (net.layer.bias, net.norm.bias, net.norm.running_mean):
        vector.data.zero_()
    cases = of_each_kind(1, 32, 12, 12, kinds=["huge", "infinite"])
    assert compare(net, cases, on_sizes, UNCOMPILED + COMPILED) == set(cases)


def over_the_range():
    """Numbers of every size and both signs, closely spaced where the functions bend or end."""
    sizes = torch.cat([torch.logspace(-44, 37.9, 2000), torch.linspace(0, 110, 6000)])
    return torch.cat([sizes, -sizes, torch.tensor([math.nan, -math.inf] * 8)])


def half_of_x(model, x):
    """Torch takes GELU from x / 2 * (1 + erf), which cancels below zero."""
    return size_of(x) / 2


STEPS = {
    "sigmoid": (torch.sigmoid, None),
    "silu": (F.silu, None),
    "tanh": (torch.tanh, None),
    "exp": (torch.exp, None),
    "gelu": (F.gelu, half_of_x),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), half_of_x),
    "hardswish": (F.hardswish, None),
    "hardsigmoid": (F.hardsigmoid, None),
    "leaky_relu": (F.leaky_relu, None),
    "relu": (F.relu, None),
    "clamp": (lambda x: (-x).clamp(-1, 0), None),
    "arithmetic": (lambda x: (x.abs() / 3) ** 3 * (7 / x), None),
}


@pytest.mark.parametrize("name", STEPS)
def test_elementwise_steps(name):
    (function, terms), x = STEPS[name], over_the_range()
    cases = {"all": [x], "the ends": [x.nan_to_num(math.inf, neginf=3e38)]}
    is_signed = name != "gelu"  # The zeros of torch's tail have another sign with AVX2.
    assert "all" in compare(after(function), cases, terms, roundings=8, signed_zeros=is_signed)


def test_gelu_has_no_tail_where_torch_has_none():
    net = after(lambda x: F.gelu(x) + F.gelu(x, approximate="tanh"))
    cases = {"tail": [-torch.linspace(6, 30, 1000)]}
    assert compare(net, cases, lambda _, x: 0 * x, roundings=0) == {"tail"}


POOLS = {
    "global": (lambda x: F.adaptive_avg_pool1d(x, 1), (1, 16, 50_000)),
    "lines": (lambda x: x.mean((2, 3)), (1, 20, 9_000, 2)),
    "mean": (lambda x: F.avg_pool2d(x, 3, 2, 1), (1, 20, 13, 14)),
    "maximum": (lambda x: F.max_pool2d(x, 3, 2, 1), (1, 20, 13, 14)),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), (1, 20, 7, 9)),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling(name):
    function, (images, channels, *sizes) = POOLS[name]
    x = torch.empty(images, *sizes, channels).movedim(-1, 1)
    kinds = ("constant", "positive", "offset", "infinite") if x.numel() > 1e5 else KINDS
    cases = {kind: [like(x, kind)] for kind in kinds}
    computed = compare(after(function), cases, lambda model, x: model(size_of(x)), roundings=4)
    assert computed >= set(kinds) & set(FINITE_KINDS)


def test_the_mean_of_ones_is_one():
    net = after(lambda x: torch.cat([F.avg_pool1d(x, n).flatten() for n in (7, 41, 47, 55)]))
    assert compare(net, {"ones": [torch.ones(1, 16, 60)]}, roundings=0) == {"ones"}


@pytest.mark.parametrize("rows, columns", [(37, 5), (21, 70), (6, 16_000)])
@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_norms(norm, rows, columns):
    def terms(model, x):
        """Each element and the mean, over the deviation."""
        centred = x - x.mean(1, True) * (norm is F.layer_norm)
        deviation = (centred.square().mean(1, True) + 1e-5).sqrt()
        return (x.abs() + x.abs().mean(1, True) * (norm is F.layer_norm)) / deviation

    cases = of_each_kind(rows, columns)
    cases["first is large"] = [cases["noise"][0].index_fill(1, torch.tensor(0), 1e6)]
    net = after(lambda x: norm(x, (columns,), eps=1e-5))
    computed = compare(net, cases, terms, roundings=4)
    assert computed >= set(FINITE_KINDS) - {"huge", "fill_value"} | {"first is large"}


@pytest.mark.parametrize(
    "shape, groups", [((2, 40, 9, 7), 4), ((1, 150, 3000), 150), ((1, 1100, 5), 2)]
)
def test_group_norm(shape, groups):
    def terms(model, x):
        each = x.reshape(len(x), groups, -1)
        deviation = (each.var(2, correction=0, keepdim=True) + 1e-5).sqrt()
        return 2 * ((each.abs() + each.abs().mean(2, True)) / deviation).view(shape) + 2

    x, norm = (
        torch.empty(shape).movedim(1, -1).contiguous().movedim(-1, 1),
        nn.GroupNorm(groups, shape[1]),
    )
    norm.weight.uniform_(0.5, 2), norm.bias.uniform_(-2, 2)
    cases = {kind: [like(x, kind)] for kind in KINDS}
    cases["first is large"] = [cases["noise"][0].index_fill(-1, torch.tensor(0), 1e6)]
    net = Net(lambda m, x: (m.norm(x), m.layer(m.row))[0], norm=norm, **_layer())
    with launched() as kernels:
        computed = compare(net, cases, terms, roundings=4)
    assert "group_norm" in kernels
    assert computed >= set(FINITE_KINDS) - {"huge", "fill_value"} | {"first is large"}


@pytest.mark.parametrize("columns", [1, 3, 32, 70, 30_000])
@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_softmax(function, columns):
    def terms(model, x):
        """The logarithm of a sum that is about 1 has the error of that sum."""
        return model(x).abs() + (function is F.log_softmax)

    cases = of_each_kind(5, columns, kinds=KINDS if columns < 100 else ("constant", "positive"))
    cases["faint"] = [torch.linspace(0, -110, columns) * torch.linspace(0.2, 1, 5)[:, None]]
    with launched() as kernels:
        assert compare(after(lambda x: function(x, 1)), cases, terms, roundings=8) == set(cases)
    assert "softmax" in kernels


def written_out(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("queries", [2, 9])
@pytest.mark.parametrize("keys", [40, 4000])
@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, causal, written_out])
def test_attention(attend, keys, queries):
    q, k = (
        like(torch.empty(1, 1, queries, 16), "noise"),
        like(torch.empty(1, 1, keys, 16), "noise", 1),
    )
    cases = {kind: [q, k, like(k, kind, 2)] for kind in KINDS}
    cases["equal weights"] = [0 * q, k, like(k, "constant")]
    cases |= {("keys", kind): [q, like(k, kind), k] for kind in ("nan", "infinite", "tiny")}
    # The first key takes all but e^-80 of the weight, and its value is zero.
    first = (torch.arange(keys) == 0).view(-1, 1).float().expand_as(k).contiguous()
    cases["faint weights"] = [torch.ones_like(q), 20 * first, 1e12 * (1 - first)]
    computed = compare(after(attend), cases, lambda model, q, k, v: model(q, k, size_of(v)))
    assert computed >= set(FINITE_KINDS) - {"fill_value"} | {"equal weights", "faint weights"}


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_waves(function):
    cases = of_each_kind(7, 90)
    cases["quarter turns"] = [torch.arange(-315, 315).view(7, 90) * (math.pi / 2)]
    cases["far"] = [torch.logspace(0, 8.9, 630).view(7, 90)]
    computed = compare(after(function), cases, roundings=2, signed_zeros=True)
    assert computed >= {"noise", "zeros", "tiny", "nan", "quarter turns", "far"}
