"""Writes in every form in which torch takes them, and calls of which nothing is known."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.graph.forcing import Net, check, forced

ONE_WAY = [("onednn", 0, False)]


def after_dropout(x):
    return F.dropout(x, training=False).relu_()


def with_a_size(x):
    width = x.size(0) + 1
    return torch.add(x, width, out=torch.empty_like(x)) * width


WRITES = {
    "a number as a flag": lambda x: F.relu(x, 32),
    "a flag by name": lambda x: F.leaky_relu(x, inplace="yes"),
    "a flag that is false": lambda x: F.silu(x, 0),
    "dropout": lambda x: F.dropout(x, 0.5, True, 1),
    "alpha dropout": lambda x: F.feature_alpha_dropout(x, 0.5, True, 1),
    "out by position": lambda x: F.normalize(x.sin(), 2.0, 1, 1e-12, x),
    "input by name": lambda x: torch.relu_(input=x),
    "an operator's own name": lambda x: torch.ops.aten.abs_(x),
    "a list": lambda x: torch._foreach_abs_([x])[0],
    "through an idle dropout": after_dropout,
    "beside a size": with_a_size,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_later_readers(name):
    def step(m, x):
        x = m.layer(x)
        return WRITES[name](x) + x

    check(Net(step, layer=nn.Linear(8, 8)), torch.randn(5, 8), ways=ONE_WAY, dynamic=True)


def _statistics(m):
    return m.norm.running_mean, m.norm.running_var


IDS = torch.tensor([[0, 3], [3, 5]])
TO_STATE = {
    "an integer norm": lambda m, x: F.embedding(IDS, m.layer.weight, max_norm=1),
    "a norm of zero": lambda m, x: F.embedding(IDS, m.layer.weight, None, 0),
    "a bag's norm": lambda m, x: F.embedding_bag(IDS, m.layer.weight, None, 1),
    "statistics": lambda m, x: F.batch_norm(x, *_statistics(m), training=True),
    "instance statistics": lambda m, x: F.instance_norm(x.T[None], *_statistics(m)),
    "statistics in C++": lambda m, x: torch.native_batch_norm(
        x, None, None, *_statistics(m), True, 0.1, 1e-5
    )[0],
}


@pytest.mark.parametrize("name", TO_STATE)
def test_a_write_to_a_weight_or_a_buffer_happens_as_in_the_plain_call(name):
    def step(m, x):
        return TO_STATE[name](m, x), m.layer(x) * m.norm.running_mean.exp()

    net = Net(step, layer=nn.Linear(8, 8), norm=nn.BatchNorm1d(8))
    nn.init.normal_(net.layer.weight)
    twin, x = copy.deepcopy(net), torch.randn(5, 8)
    torch.compiler.reset()
    with forced(*ONE_WAY[0]) as ran:
        for _ in range(2):
            torch.testing.assert_close(torch.compile(net, backend="autolayout")(x), twin(x))
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    assert not ran


def test_a_function_that_only_looks_like_torchs_is_not_trusted(plain_programs):
    plain_programs.append("relu")

    @torch.compiler.allow_in_graph
    @functools.wraps(F.relu)
    def relu(x):
        return x.clamp_(max=0) + 1

    net = Net(lambda m, x: relu(y := m.layer(x)) + y, layer=nn.Linear(8, 8))
    assert "relu" in check(net, torch.randn(5, 8), ways=ONE_WAY).left


def test_calls_that_only_read_leave_a_layer_to_its_kernel():
    def step(m, x):
        y = m.layer(x)
        found = y.sort().values, torch.linalg.norm(y), torch.fft.fft(y).real, y.split(4, 1)[0] * 2
        found += torch.einsum("ab->b", y), y.T.half(), (y > 0) & ~(y > 1), y.norm(), 2 / y
        return *found, F.instance_norm(y[None], None, None, m.layer.bias[:5]), torch.Tensor.sin(y)

    assert check(Net(step, layer=nn.Linear(8, 8)), torch.randn(5, 8), ways=ONE_WAY).fused
