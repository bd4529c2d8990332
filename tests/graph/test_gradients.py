"""With gradients, a graph only chooses layouts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from tests.graph.forcing import Net
from tests.operators.forcing import assert_same


def network(m, x):
    skip = F.relu(m.norm(m.first(x)), inplace=True)
    low = F.dropout(m.second(F.max_pool2d(skip, 2)).relu_(), 0.3)
    joined = torch.cat([F.interpolate(m.third(low), scale_factor=2), skip], 1)
    joined += 1
    return m.last(joined).view(len(x), -1), skip


@pytest.fixture
def net():
    sizes = {"first": (3, 8), "second": (8, 8), "third": (8, 8), "last": (16, 2)}
    layers = {name: nn.Conv2d(*pair, 3, padding=1) for name, pair in sizes.items()}
    with torch.enable_grad():
        yield Net(network, norm=nn.BatchNorm2d(8), **layers).train()


def steps(model, call, x):
    torch.manual_seed(3)
    found = []
    for _ in range(3):
        model.zero_grad()
        scores, skip = call(x)
        (scores.square().mean() + skip.mean()).backward()
        found += [scores, skip, *(each.grad for each in model.parameters() if each.dim() > 1)]
    return [*found, *model.buffers(), torch.get_rng_state()]


def test_training_gives_the_plain_results_gradients_buffers_and_random_state(net):
    x, plain = torch.randn(4, 3, 12, 12), copy.deepcopy(net)
    fast = autolayout.dispatch(net, strategies=["graph"])
    assert_same(steps(net, fast, x), steps(plain, plain, x), tolerance=2e-4)
    report = autolayout.explain(fast, x)
    assert report.winner == "graph" and "with the channels last" in str(report)


def test_torch_compile_leaves_gradients_to_autograd(net):
    x, plain = torch.randn(4, 3, 12, 12), copy.deepcopy(net)
    compiled = torch.compile(net, backend="autolayout")
    assert_same(steps(net, compiled, x), steps(plain, plain, x), tolerance=2e-4)


def test_long_statistics_and_gradients_of_biases_are_as_exact_as_the_plain_calls(net):
    plain, x = copy.deepcopy(net), torch.randn(8, 3, 48, 48)
    fast = autolayout.dispatch(net, strategies=["graph"])
    fast(x)
    found = []
    for model, call in ((net, fast), (plain, plain)):
        torch.manual_seed(3)
        skip = call(x * 1e-2 + 7)[1]
        found.append([skip, *torch.autograd.grad(skip.square().sum(), model.norm.weight)])
    assert_same(*found, tolerance=2e-4)
