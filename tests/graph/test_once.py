"""What draws, or has another effect, runs once in a call, and no generator is put back."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from autolayout.errors import DeclinedError
from autolayout.graph.runtime.bound import BoundGraph
from tests.graph.forcing import Net, forced

calls = []


@torch.library.custom_op("autolayout_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    calls.append(1)
    return x + 1


counted.register_fake(torch.empty_like)


def in_place(x):
    noise = torch.empty_like(x)
    noise[0].normal_(), noise[1:].uniform_()
    return x * noise


MIDDLES = {
    "dropout": F.dropout,
    "dropout in place": lambda x: F.dropout(x, inplace=True),
    "noise": lambda x: x + torch.randn_like(x) * torch.rand(()),
    "through views": in_place,
    "gumbel": F.gumbel_softmax,
    "custom": counted,
}


def seeded(function, x):
    torch.manual_seed(1), calls.clear()
    with mock.patch.object(torch, "set_rng_state", side_effect=AssertionError):
        return function(x), torch.rand(4), len(calls)


def model_with(middle):
    first, last = nn.Linear(16, 16), nn.Linear(16, 16)
    return Net(lambda m, x: m.last(middle(m.first(x))), first=first, last=last)


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_graph_that_declines_at_its_end(middle):
    model, x = model_with(MIDDLES[middle]), torch.randn(4, 16)
    compiled = torch.compile(model, backend="autolayout")
    with forced("torch", compiled=False) as ran:
        real = BoundGraph.__call__

        def declining(*args):
            real(*args)
            raise DeclinedError

        compiled(x), ran.clear()
        with mock.patch.object(BoundGraph, "__call__", declining):
            assert_close(seeded(compiled, x), seeded(model, x))
    assert ran


@pytest.mark.parametrize("middle", ["dropout", "custom"])
def test_the_trials_of_the_backend_are_part_of_the_call(middle):
    model, x = model_with(MIDDLES[middle]), torch.randn(4, 16)
    compiled = torch.compile(model, backend="autolayout")
    with mock.patch.object(
        BoundGraph, "__call__", autospec=True, side_effect=BoundGraph.__call__
    ) as run:
        assert_close(seeded(compiled, x), seeded(model, x))
    assert run.call_count > 1


@pytest.mark.parametrize("extra", [{"mode": "max-autotune"}, {"options": {"trace.enabled": False}}])
def test_the_backend_takes_inductors_keywords(extra):
    model, x = model_with(F.relu), torch.randn(4, 16)
    with forced("torch", compiled=False) as ran:
        assert_close(torch.compile(model, backend="autolayout", **extra)(x), model(x))
    assert ran
