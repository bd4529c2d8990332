"""Compiled code runs only for the Python values and the operators that it is good for."""

import math
import random
import types
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import autolayout
from autolayout import dispatch, explain
from autolayout.functions.strategies import compiled

RATE = 0.5


def force(function, **options):
    return dispatch(function, strategies=["compiled"], **options)


def test_each_call_uses_its_own_float(inductor):
    shift = 1 + random.SystemRandom().random()  # The fault needs a cold cache in torch.

    def normed(x, s):
        return (F.rms_norm(x * s, x.shape[-1:], eps=s + 0.01) * 0.5 + shift).abs() * 2 - 1

    fast, x = force(normed), torch.randn(16, 32)
    assert explain(fast, x, 4.0).winner == "compiled"
    for step in range(12):
        assert_close(fast(x, 3.1 - 0.23 * step), normed(x, 3.1 - 0.23 * step))


@pytest.mark.parametrize(
    "values", [(0.5, 0.25), (0.0, -0.0), (1j, 2j), (100, 101), (np.float32(2), np.float32(3))]
)
@pytest.mark.parametrize("nested", [False, True])
def test_other_arguments_get_the_plain_call(values, nested, graphs, image):
    def function(x, given):
        return x * (given["s"][0] if nested else given)

    tuned, other = ({"s": [value]} if nested else value for value in values)
    x = image()
    assert explain(force(function), x, tuned).winner == "compiled"
    # A new wrapper has only the plan, and meets the other value first.
    fast, count = force(function), len(graphs)
    assert_close(fast(x, other), function(x, other))
    report = explain(fast, x, other)
    assert report.winner == "native" and "compiled for" in report.reason and len(graphs) == count
    assert explain(fast, x, given=tuned).winner == "compiled"


@pytest.mark.parametrize(
    "home", ["global", "closure", "attribute", "class", "config", "layer", "buffer"]
)
def test_other_values_in_reach_get_the_plain_call(home, graphs, image, monkeypatch):
    cell = 0.5

    class Model(nn.Module):
        shared = 0.5

        def __init__(self):
            super().__init__()
            self.own, self.config = 0.5, types.SimpleNamespace(rate=0.5)
            self.layer, self.steps = nn.LeakyReLU(0.5), 0
            self.register_buffer("table", torch.ones(1))
            self.table.scale = 0.5

        def forward(self, x):
            x = x * self.table.scale
            return self.layer(x) * RATE * cell * self.own * self.shared * self.config.rate

    model, x = Model(), image()
    fast = force(model)
    fast(x)
    model.steps += 1  # Which `forward` never reads.
    assert explain(fast, x).winner == "compiled"
    count = len(graphs)
    if home == "global":
        monkeypatch.setitem(globals(), "RATE", 2.0)
    elif home == "closure":
        cell = 2.0
    else:
        holder, name = {
            "attribute": (model, "own"),
            "class": (Model, "shared"),
            "config": (model.config, "rate"),
            "buffer": (model.table, "scale"),
            "layer": (model.layer, "negative_slope"),
        }[home]
        setattr(holder, name, 2.0)
    assert_close(fast(x), model(x))
    assert explain(fast, x).winner == "native" and len(graphs) == count


def test_a_python_value_in_the_result(image):
    fast, x = force(lambda x, rate: (x + 1, rate * 2)), image()
    assert [fast(x, rate)[1] for rate in (0.5, 0.25, 0.5)] == [1.0, 0.5, 1.0]


@pytest.fixture
def validating():
    """Another test's own `torch.compile` may have turned these checks off."""
    torch.distributions.Distribution.set_default_validate_args(True)


def test_compiling_leaves_the_checks_of_distributions_on(validating, image):
    from torch._dynamo.eval_frame import TorchPatcher

    TorchPatcher.patch.cache_clear()  # As in a process that has not compiled yet.
    assert explain(force(torch.sin), image()).winner == "compiled"
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def reason_not_to_compile(function, *args):
    """With default options."""
    return explain(dispatch(function), *args).rows()[-1]["reason"]


@pytest.fixture(params=[False, True], ids=["no_grad", "inference"])
def without_gradients(request):
    """In inference mode, composite operators are not taken apart."""
    with torch.inference_mode(request.param), torch.no_grad():
        yield


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.binary_cross_entropy(x, x),
        lambda x: x.long() // (x.long() + 1),
        lambda x: x.long() % (x.long() + 1),
        lambda x: torch.div(x.long(), x.long() + 1, rounding_mode="trunc"),
        lambda x: torch._assert_async((x >= 0).all()) or x * 2,
        lambda x: x * 2 if x.min() >= 0 else 1 / 0,
        lambda x: torch.distributions.Normal(x, x + 1).log_prob(x),
        lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4)),
        lambda x: torch.linalg.inv(x + 4 * torch.eye(4)),
        lambda x: F.one_hot(x.long(), 3),
        lambda x: x.long().flatten().bincount(),
        lambda x: x.multinomial(1),
        lambda x: x.bernoulli(),
        lambda x: torch.normal(x, x),
        lambda x: x[x.long()[0]],
        lambda x: x.repeat_interleave(x.long()[0] + 1, 0),
    ],
)
def test_what_checks_values_is_not_compiled_unasked(function, without_gradients, validating):
    assert "may raise" in reason_not_to_compile(function, torch.rand(4, 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ConvTranspose2d(4, 4, 3),
            nn.GroupNorm(2, 4),
            nn.InstanceNorm2d(4),
            nn.Hardswish(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Dropout(),
            nn.Linear(16, 4),
            nn.RMSNorm(4),
            nn.LogSoftmax(1),
        ).eval(),
        lambda: nn.Sequential(
            nn.Flatten(1, 2), nn.TransformerEncoderLayer(5, 1, 8, batch_first=True)
        ).eval(),
        lambda: lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True).softmax(1),
        lambda: lambda x: x.sort(2).values.cumsum(1).topk(2).values.std(0) / x.amax() // 2,
        lambda: lambda x: torch.where(x > 0, x, 0).masked_fill(x < -1, 1).long() % 3,
        lambda: lambda x: torch.cat([x, 1 - x**2]).float().repeat_interleave(2, 1).chunk(2)[0] + 1,
    ],
    ids=["convolutions", "encoder", "attention", "reductions", "masks", "shapes"],
)
def test_usual_work_is_still_compiled_unasked(make, without_gradients, image, monkeypatch):
    monkeypatch.setitem(compiled._WORTH_SECONDS, "normal", math.inf)  # The last reason of all.
    assert "too short to gain" in reason_not_to_compile(make(), image())


def test_naming_compiled_still_opts_in():
    assert explain(force(lambda x: x[x.long()[0]]), torch.rand(4, 4)).winner == "compiled"


@pytest.mark.parametrize(
    ("function", "winner"),
    [(lambda p: F.binary_cross_entropy(p, p), "native"), (lambda p: p.sin() * 2, "compiled")],
)
def test_a_plan_of_the_first_release_is_vetted(function, winner):
    from autolayout import settings
    from autolayout.engine.dispatcher import replace_plan
    from autolayout.engine.plan import Decision
    from autolayout.functions.recipe import Output, Recipe

    p = torch.rand(8)
    order = tuple(range(function(p).dim()))
    recipe = Recipe(outputs=(Output("torch.float32", False, 0, order, order),))
    with autolayout.configure(mode="frozen"):
        spec = explain(dispatch(function), p).spec
        replace_plan(spec, settings.current(), Decision(recipe.choice("compiled"), "stored"))
        report = explain(dispatch(function), p)
    assert (report.winner, report.source) == (winner, "cache")


@pytest.mark.parametrize(("effort", "later"), [("full", 0), ("normal", 1)])
def test_at_full_effort_another_size_of_the_bucket_does_not_compile(effort, later, graphs):
    fast = force(lambda x: x.sin() * 2)
    with autolayout.configure(effort=effort):
        fast(torch.randn(7, 12))
        before, x = len(graphs), torch.randn(6, 15)
        assert torch.equal(fast(x), x.sin() * 2)
    assert len(graphs) - before == later


@pytest.mark.parametrize(
    ("effort", "seconds", "is_repaid"),
    [("normal", 2e-3, True), ("normal", 5e-4, False), ("full", 5e-4, True)],
)
def test_what_compiling_saves_must_repay_its_start(effort, seconds, is_repaid, monkeypatch):
    found, real = [], compiled._unwanted

    def unwanted(described, evidence):
        found.append(real(described, replace(evidence, best_seconds=seconds)))
        return "it is not tried here"

    monkeypatch.setattr(compiled, "_unwanted", unwanted)
    with autolayout.configure(effort=effort):
        dispatch(lambda x: x.half().sin() + 1)(torch.randn(300, 300))
    assert [reason is None for reason in found] == [is_repaid]
