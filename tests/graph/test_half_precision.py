"""Graphs in bfloat16, in float16 and under autocast, with each method of their layers forced."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout.graph import runs
from autolayout.layers.convolution import IN_16_BITS
from tests.data_kinds import like
from tests.graph.forcing import Net, batch_norm, check, forced, is_available
from tests.marks import needs_compiler

pytestmark = needs_compiler

HALVES = torch.bfloat16, torch.float16
IN_PLACE = "in_place", 0, True
WAYS = [
    *((name, size, True) for name in ("in_place", "packed", "onednn") for size in (0, IN_16_BITS)),
    *(("winograd", 4, True), ("torch", IN_16_BITS, True), ("captured", IN_16_BITS, False)),
    *(("onednn", 0, False), ("mkl", 0, False), ("torch", 0, False)),
]
each_precision = pytest.mark.parametrize(
    ("dtype", "casts"),
    [
        (torch.bfloat16, False),
        (torch.float16, False),
        (torch.bfloat16, True),
        (torch.float16, True),
    ],
    ids=["bfloat16", "float16", "autocast", "autocast-float16"],
)


def results(model, *args, ways=WAYS, autocast=None, may_decline=False):
    """Yields each way, its programs, their result, and the plain call's."""
    torch.compiler.reset()
    compiled = torch.compile(model, backend="autolayout", dynamic=False)
    for way in ways:
        with forced(*way) as ran, torch.autocast("cpu", autocast, enabled=autocast is not None):
            got, want = compiled(*args), model(*args)
        assert ran or may_decline, f"with {way}, the graph ran as captured"
        assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride()), way
        yield way, ran, got, want


def convolutional():
    def block(m, x):
        y = F.max_pool2d(F.relu(m.norm(m.stem(x))), 3, 2, 1)
        y = F.silu(m.depthwise(F.gelu(m.pointwise(y)))) + y
        y = torch.cat([m.up(m.grouped(y)), F.interpolate(y, scale_factor=2, mode="bilinear")], 1)
        return m.square(y * y.mean((2, 3), keepdim=True).sigmoid())

    return Net(
        block,
        stem=nn.Conv2d(3, 40, 5, padding=2),
        norm=batch_norm(40),
        pointwise=nn.Conv2d(40, 40, 1),
        depthwise=nn.Conv2d(40, 40, 3, padding=1, groups=40),
        grouped=nn.Conv2d(40, 20, 3, padding=1, groups=2),
        up=nn.ConvTranspose2d(20, 10, 2, 2),
        square=nn.Conv2d(50, 21, 3),
    ), (2, 3, 18, 22)


def transformer():
    def block(m, x):
        y = m.norm(x)
        q, k, v = (each(y).unflatten(-1, (3, 18)).transpose(1, 2) for each in (m.q, m.k, m.v))
        x = x + m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + torch.addmm(m.bias, F.gelu(m.up(m.norm(x))).flatten(0, 1), m.down).view(x.shape)

    layers = {name: nn.Linear(54, 54) for name in ("q", "k", "v", "out")}
    others = {"up": nn.Linear(54, 99), "down": torch.randn(99, 54) / 10, "bias": torch.randn(54)}
    return Net(block, norm=nn.LayerNorm(54), **layers, **others), (2, 37, 54)


@each_precision
@pytest.mark.parametrize("make", [convolutional, transformer])
def test_each_method_is_at_least_as_close_to_float32_as_the_plain_call(make, dtype, casts):
    model, shape = make()
    model, taken = model if casts else model.to(dtype), set()
    for kind in ("noise", "positive", "outliers" if dtype == torch.float16 else "hole"):
        x = like(torch.empty(shape, dtype=torch.float32 if casts else dtype), kind)
        exact = copy.deepcopy(model).double()(x.double())
        ways = WAYS if kind == "noise" else WAYS[:4]
        for way, ran, got, want in results(model, x, ways=ways, autocast=dtype if casts else None):
            # Layers that multiply in 16 bits round about as often as the plain call.
            slack = 1.1 if way[1] == IN_16_BITS else 1.0
            assert (got - exact).norm() <= slack * (want - exact).norm(), (way, kind)
            taken |= set(ran[0].methods)
    assert taken >= set(filter(is_available, ["in_place", "packed", "onednn"]))


@each_precision
def test_a_transformer_reads_its_weights_in_place_and_launches_its_siblings_once(dtype, casts):
    model, shape = transformer()
    model, x = (each if casts else each.to(dtype) for each in (model, torch.randn(shape)))
    ((_, (ran,), *_),) = results(model, x, ways=[IN_PLACE], autocast=dtype if casts else None)
    names = [getattr(each, "kernel", None) for each in ran.program.operations]
    assert [x.name for x in names if x].count("in_place") == 4
    assert bool(ran.program.packed) == (casts and dtype == torch.float16)  # That cast may overflow.


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_a_weight_that_is_tied_shared_and_written_is_read_where_it_lies(dtype):
    model = Net(
        lambda m, ids: m.head(m.table(ids).tanh()),
        table=nn.Embedding(90, 33),
        head=nn.Linear(33, 90),
    )
    model.head.weight = model.table.weight
    model, ids = model.to(dtype).share_memory(), torch.arange(7)
    compiled, address = torch.compile(model, backend="autolayout"), model.head.weight.data_ptr()
    with forced(*IN_PLACE) as ran, autolayout.configure(weight_copies="off"):
        for factor in (1, -2, 0.25):
            model.table.weight.data.mul_(factor)
            torch.testing.assert_close(compiled(ids), model(ids), atol=0.15, rtol=0.02)
    assert [x.methods for x in ran] == [["in_place"]] * 3
    assert model.head.weight.data_ptr() == address and model.head.weight.is_shared()


def _filled(layer, value):
    nn.init.constant_(layer.weight, value), nn.init.zeros_(layer.bias)
    return layer


OVERFLOWS = {
    "result": lambda m, x: m.large(x),
    "scaled back": lambda m, x: m.large(x) / 1024,
    "next layer": lambda m, x: m.small(m.large(x).relu()),
    "residual": lambda m, x: (m.middling(x) + x * 300) * 0.5,
    "chain": lambda m, x: m.small(m.middling(x) * 2),
    "mask": lambda m, x: torch.where(x > 2, m.small(x), -1e9).float(),
    "wide mask": lambda m, x: torch.where(x > 2, m.small(x), torch.tensor(-1e9)) / 4,
    "pool": lambda m, x: F.avg_pool2d(m.middling(x), (2, 1), divisor_override=1) / 4,
    "elu": lambda m, x: F.elu(-m.small(x), alpha=1e5) / 4,
    "sum": lambda m, x: m.middling(x).sum(1) / 64,
}


@pytest.mark.parametrize("casts", [False, True], ids=["float16", "autocast"])
@pytest.mark.parametrize("name", OVERFLOWS)
def test_what_overflows_in_float16_is_infinite(name, casts):
    sizes = {"large": 64, "middling": 16, "small": 2**-10}
    layers = {key: _filled(nn.Conv2d(32, 32, 1), value) for key, value in sizes.items()}
    model, x = Net(OVERFLOWS[name], **layers), torch.ones(1, 32, 5, 6, dtype=torch.float16)
    x[..., 0] = 96
    given = {"autocast": torch.float16} if casts else {}
    for way, _, got, want in results(model if casts else model.half(), x, **given):
        assert want.isinf().any() and not want.isinf().all()
        torch.testing.assert_close(got, want, msg=str(way))


@pytest.mark.parametrize("name", ["layer.weight", "layer.bias", "values"])
def test_what_autocast_casts_to_float16_overflows(name):
    def attend(m, x):
        y = m.layer(x)
        return torch.cat([y, F.scaled_dot_product_attention(x, x, m.values), x @ m.values.mT], -1)

    model = Net(attend, layer=_filled(nn.Linear(16, 16), -4e4), values=torch.zeros(1, 1, 9, 16))
    model.get_parameter(name).view(-1)[0] = 1e5
    x = torch.full((1, 1, 9, 16), 1 / 16)
    outcomes = list(results(model, x, autocast=torch.float16, may_decline=True))
    assert any(ran for _, ran, *_ in outcomes)  # Some kernels leave what is not finite to torch.
    for way, _, got, want in outcomes:
        assert want.isinf().any()
        torch.testing.assert_close(got, want, msg=str(way))


CONSISTENT = {
    "upcast": lambda y: y.float() == y.amax(-1, keepdim=True),
    "difference": lambda y: (y - (top := y.amax(-1, keepdim=True)) == 0) & (top != 7),
    "rectified": lambda y: (y - (top := y.relu().amax(-1, keepdim=True)) == 0) & (top != 7),
    "there and back": lambda y: y.float().to(y.dtype) - y == 0,
}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", CONSISTENT)
def test_a_value_is_rounded_for_all_its_readers_or_for_none(name, dtype):
    model = Net(lambda m, x: CONSISTENT[name](m.layer(x)), layer=nn.Linear(40, 40)).to(dtype)
    for way, _, got, want in results(model, torch.randn(30, 40).to(dtype), ways=[IN_PLACE]):
        assert want.any(1).all() and torch.equal(got, want), way


@pytest.mark.parametrize("method", ["in_place", "packed"])
def test_bands_in_bfloat16_give_the_bits_of_whole_layers(method, monkeypatch):
    taps = 1 if method == "in_place" else 3
    layers = nn.Conv2d(12, 40, 1), nn.ReLU(), nn.Conv2d(40, 20, taps, padding=taps // 2)
    model, x = nn.Sequential(*layers).bfloat16(), torch.randn(2, 12, 29, 23).bfloat16()
    found = []
    for floats in (1 << 30, 5000):
        monkeypatch.setattr(runs, "band_floats", lambda floats=floats: floats)
        found += results(model, x, ways=[(method, IN_16_BITS, True)])
    (_, (whole,), bits, want), (_, (banded,), got, _) = found
    assert len(banded.program.operations) > len(whole.program.operations)
    assert torch.equal(got, bits)
    torch.testing.assert_close(got, want, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_row_that_is_masked_by_the_least_number_is_averaged(dtype):
    def attend(m, x, mask):
        y = m.layer(x)
        return (y @ y.mT / 64 + mask).softmax(-1) @ y

    mask = torch.zeros(1, 2, 20, 20, dtype=dtype)
    mask[..., 12:], mask[..., 0, :] = torch.finfo(dtype).min, torch.finfo(dtype).min
    model, x = Net(attend, layer=nn.Linear(16, 16)).to(dtype), torch.randn(1, 2, 20, 16).to(dtype)
    for way, _, got, want in results(model, x * 4, mask, ways=[IN_PLACE, WAYS[-1]]):
        eps = torch.finfo(dtype).eps
        torch.testing.assert_close(got, want, atol=8 * eps, rtol=4 * eps, msg=str(way))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_cast_rounds_and_so_does_an_operator_that_tells(dtype):
    def rounding(m, x):
        y = m.layer(x)
        return torch.stack([y - y.to(dtype).float(), (z := y.to(dtype) * 7).floor() <= z])

    model = Net(rounding, layer=nn.Linear(64, 64, bias=False))
    nn.init.eye_(model.layer.weight)
    for way, _, got, want in results(model, torch.randn(50, 64) * 9, ways=[IN_PLACE, WAYS[-1]]):
        assert want[0].any() and want[1].all() and torch.equal(got, want), way


def test_a_block_without_autocast_stays_in_float32():
    def mixed(m, x):
        with torch.autocast("cpu", enabled=False):
            exact = m.first(x)
        return torch.stack([exact, m.second(x).float()])

    model = Net(mixed, first=nn.Linear(40, 40), second=nn.Linear(40, 40))
    for way, _, got, want in results(model, torch.randn(70, 40), autocast=torch.bfloat16):
        torch.testing.assert_close(got[0], want[0], msg=str(way))
        torch.testing.assert_close(got[1], want[1], atol=0.03, rtol=0.02, msg=str(way))


@pytest.mark.parametrize("place", [0, 1], ids=["even", "odd"])
def test_pairs_leave_a_weight_that_is_not_finite_to_torch(place):
    model = Net(lambda m, x: m.layer(x).relu(), layer=nn.Conv2d(16, 20, 3, padding=1)).bfloat16()
    model.layer.weight[3, place, 0, 0] = math.inf
    x = torch.rand(1, 16, 6, 7).bfloat16()
    with forced("packed", IN_16_BITS) as ran:
        got = torch.compile(model, backend="autolayout")(x)
    assert not ran
    torch.testing.assert_close(got, model(x), equal_nan=True, atol=0, rtol=0)


IN_FLOAT32 = {
    "softmax": lambda m, x, ids: x.float().softmax(1),
    "group norm": lambda m, x, ids: F.group_norm(x.float(), 4, m.scale.float(), m.scale.float()),
    "embedding": lambda m, x, ids: F.embedding(ids, x[0, :, 0].T.float()),
}


@pytest.mark.parametrize("name", IN_FLOAT32)
def test_a_kernel_of_float32_may_be_given_a_cast_of_16_bits(name):
    parts = {"layer": nn.Linear(4, 4), "row": torch.ones(1, 4), "scale": torch.randn(32)}
    model = Net(lambda m, *args: (IN_FLOAT32[name](m, *args), m.layer(m.row))[0], **parts)
    x = torch.randn(2, 5, 6, 32).bfloat16().movedim(-1, 1)
    check(model.bfloat16(), x, torch.tensor([5, 0, 3]))
