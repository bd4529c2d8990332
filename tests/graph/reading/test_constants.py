"""What is folded: it lies as it was captured, still raises, and takes bounded work."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.graph import nodes
from autolayout.graph.reading import constants
from autolayout.program.call import named
from tests.graph.forcing import Net, check, forced

ONE_WAY = [("onednn", 0, False)]

STRIDED = {
    "contiguous": lambda w: w.t().contiguous().view(-1),
    "clone": lambda w: w.t().clone(memory_format=torch.contiguous_format).view(-1),
    "a slice": lambda w: w.repeat(1, 2)[:, :4].clone().view(-1),
    "expanded": lambda w: w[0].expand(4, 4).contiguous().view(-1),
    "computed": lambda w: (w.t().contiguous() + 1).view(-1),
    "channels last": lambda w: (
        w.view(1, 4, 2, 2).to(memory_format=torch.channels_last).permute(0, 2, 3, 1).view(-1)
    ),
}


@pytest.mark.parametrize("name", STRIDED)
def test_a_folded_constant_may_be_viewed_as_it_was_captured(name):
    net = Net(lambda m, x: x + STRIDED[name](m.w) * 2, w=torch.randn(4, 4))
    assert not check(net, torch.randn(3, 16), ways=ONE_WAY).left


UNREAD = {
    "of a weight": lambda m, x: m.w[m.index] + 1,
    "an embedding": lambda m, x: F.embedding(m.index, m.w) * 2,
    "of an argument": lambda m, x: x[m.index] + 1,
    "a literal": lambda m, x: torch.ones(4)[torch.arange(6)] + 1,
    "for its size": lambda m, x: x.new_ones(F.embedding(m.index, m.w).shape),
    "for a dead layer": lambda m, x: F.linear(x, m.w[m.index]),
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_bad_index_raises_though_nobody_reads_the_result(name):
    net = Net(lambda m, x: (UNREAD[name](m, x), x + 1)[1], w=torch.randn(4, 4))
    net.register_buffer("index", torch.tensor([1, 9]))
    torch.compiler.reset()
    with forced(*ONE_WAY[0]), pytest.raises(IndexError):
        torch.compile(net, backend="autolayout")(torch.randn(3, 4))


def _folded(outcome):
    return [node.constant for node in outcome.nodes if type(node.op) is nodes.Folded]


def test_a_value_with_two_readers_is_computed_once():
    def balanced(m, x):
        w = m.w
        for at in range(40):
            w = w / w.sum(at % 2, keepdim=True)
        return F.linear(x, w)

    found = check(Net(balanced, w=torch.rand(8, 8) + 0.1), torch.randn(3, 8), ways=ONE_WAY)
    assert found.fused and not found.left
    assert [len(each.formula.steps()) for each in _folded(found)] == [81]


def test_a_formula_is_not_bounded_by_the_depth_of_the_stack():
    node = nodes.Node("w", None, [], None)
    node.constant, calls = constants.weight(node), []
    call = named(lambda a, b: calls.append(1) or (a + b) / 2 + 1)
    for _ in range(5000):
        mean = constants.combined(call, [node] * 2)
        node = nodes.Node("w", None, [], None, mean)
    assert node.constant.call.bound()(torch.zeros(())) == len(calls) == 5000
    assert len(node.label) < 100


def test_the_end_of_a_long_chain_is_left_to_each_call(monkeypatch, as_a_model):
    def chain(m, x):
        w = m.w
        for _ in range(30):
            w = w.tanh() * 1.5
        return F.linear(x, w)

    monkeypatch.setattr(constants, "MAX_STEPS", 20)
    found = check(Net(chain, w=torch.randn(8, 8)), torch.randn(3, 8), ways=ONE_WAY)
    assert [len(each.formula.steps()) for each in _folded(found)] == [21]


def test_a_chain_whose_every_link_is_read_is_not_computed_for_each():
    def powers(m, x):
        w = m.w
        for _ in range(40):
            w = w @ m.w
            x = F.linear(x, w)
        return x

    net = Net(powers, w=nn.init.orthogonal_(torch.empty(8, 8)))
    found = check(net, torch.randn(3, 8), ways=ONE_WAY, tolerance=1e-3)
    assert 0 < sum(len(each.formula.steps()) for each in _folded(found)) < 80
