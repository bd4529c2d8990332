"""The check follows the plain call's own rounding noise, and still rejects a wrong candidate."""

import pytest
import torch
import torch.nn.functional as F

import autolayout
from autolayout import dispatch, explain
from autolayout.engine.tuning.check import Distance
from autolayout.functions.search import reference, rounding
from benchmarks.cases.models import UNet


def reason(report, name):
    return next(row["reason"] for row in report.rows() if row["candidate"].startswith(name))


def in_tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.fixture
def convolutions():
    """Four layers, whose inputs go through `rounded`, and whose channels are summed in `order`."""
    weights = [torch.randn(64, 64, 3, 3) / 17 for _ in range(4)]

    def net(x, rounded=in_tf32, order=slice(None)):
        for weight in weights:
            x = F.conv2d(rounded(x)[:, order], rounded(weight)[:, order], padding=1).relu()
        return x.contiguous()

    return net


@pytest.mark.parametrize(("factor", "winner"), [(1, "other"), (1.003, "native")])
def test_products_in_tf32_may_be_summed_in_another_order(convolutions, factor, winner):
    order = torch.randperm(64)

    def other(x):
        return convolutions(x, order=order) * factor

    report = explain(dispatch(convolutions, strategies=[other]), torch.randn(2, 64, 16, 16))
    assert report.winner == winner, report


@pytest.mark.parametrize(
    ("precision", "factor", "winner"),
    [("tf32", 1, "other"), ("tf32", 1.01, "native"), ("ieee", 1, "native")],
)
def test_tf32_may_stand_for_float32_only_where_it_is_allowed(
    convolutions, monkeypatch, precision, factor, winner
):
    monkeypatch.setattr(rounding, "float32_precision", lambda *_: precision)

    def other(x):
        return convolutions(x) * factor

    fast = dispatch(lambda x: convolutions(x, torch.clone), strategies=[other])
    assert explain(fast, torch.randn(2, 64, 16, 16)).winner == winner


@pytest.fixture
def unet():
    return UNet(width=16).train(), torch.randn(2, 3, 96, 96)


def test_gradients_of_a_deep_network_may_differ_by_its_own_noise(unet, monkeypatch):
    model, x = unet

    def other(x):
        return model(x.contiguous(memory_format=torch.channels_last)).contiguous()

    assert explain(dispatch(lambda x: model(x), strategies=[other]), x).winner == "other"
    monkeypatch.setattr(reference.Checker, "_noise", lambda *_: {})
    report = explain(dispatch(lambda y: model(y), strategies=[other]), x)
    assert "in a gradient" in reason(report, "other")  # The bound alone refuses it.


def test_gradients_of_a_deep_network_that_are_one_percent_off_are_rejected(unet):
    model, x = unet

    def sabotaged(x):
        y = model(x.contiguous(memory_format=torch.channels_last)).contiguous()
        return y + 0.01 * (y - y.detach())

    report = explain(dispatch(lambda x: model(x), strategies=[sabotaged]), x)
    assert report.winner == "native"
    assert "of the norm, and rounding explains" in reason(report, "sabotaged")


def test_one_wrong_element_is_not_taken_for_noise(convolutions):
    def other(x):
        y = convolutions(x)
        y[0, 0, 0, 0] += 0.2
        return y

    report = explain(dispatch(convolutions, strategies=[other]), torch.randn(2, 64, 16, 16))
    assert "differ by up to 0.2, where a typical one is" in reason(report, "other")


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_distance_spans_blocks(dtype):
    expected = torch.randn(400, 400, dtype=dtype)
    distance = Distance.of(expected * 1.01, expected)
    assert [distance.norm, distance.peak, distance.bias] == pytest.approx([0.01] * 3, rel=1e-3)
    noisy = Distance.of(expected + 0.01 * torch.randn_like(expected), expected)
    assert noisy.norm == pytest.approx(0.01, rel=0.02) and noisy.bias < 2e-4
    spoilt = expected.clone()
    spoilt[-1, -1] = torch.nan
    assert not Distance.of(spoilt, expected).may_be_rounding()
    assert Distance.of(spoilt, spoilt).norm == 0


def test_the_precision_of_convolutions_is_in_the_spec_unless_it_is_the_default():
    fast, x = dispatch(torch.tanh, strategies=["contiguous"]), torch.randn(6, 5).T
    usual = explain(fast, x)
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        with autolayout.configure(mode="strict"):  # Release 0.1.0 made no difference.
            assert explain(fast, x).winner == "contiguous"
        coarse = explain(fast, x)
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"
    assert coarse.source == "tuned"
    assert coarse.spec.differences(usual.spec) == {"conv_precision": ("bf16", None)}
