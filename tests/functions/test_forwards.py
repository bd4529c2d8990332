"""Modules whose `forward` is replaced, and options that are written without `self`."""

import copy
import functools
import pickle
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from autolayout import dispatch, explain


def hooked(module, x):
    return module._old_forward(x) + 1


def add_hook(module):
    """As accelerate does it."""
    module._old_forward = module.forward
    module.forward = functools.update_wrapper(functools.partial(hooked, module), module.forward)
    return module


@pytest.fixture(params=["before", "after", "both"])
def wrapped(request, forced):
    """A dispatched module with hooks, and what they add to its result."""
    model = nn.Conv2d(4, 4, 1)
    if request.param == "both":
        model.forward = functools.partial(nn.Conv2d.forward, model)
    fast = forced(add_hook(model) if request.param == "before" else model)
    return fast if request.param == "before" else add_hook(fast)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_its_own_weights(clone, wrapped, image):
    x = image()
    expected = nn.Conv2d.forward(wrapped, x) + 1
    assert_close(wrapped(x), expected)
    twin = clone(wrapped)
    nn.init.zeros_(twin.weight), nn.init.zeros_(twin.bias)
    assert twin(x).eq(1).all()
    assert_close(wrapped(x), expected)


def test_forward_can_be_replaced_restored_and_deleted(wrapped, strategy, image):
    x = image()
    expected = nn.Conv2d.forward(wrapped, x)
    wrapped(x)
    before = wrapped.forward
    wrapped.forward = types.MethodType(lambda self, x: before(x).mT * 2, wrapped)
    assert_close(wrapped(x), (expected + 1).mT * 2, check_stride=True)
    wrapped.forward = before
    assert_close(wrapped(x), expected + 1)
    del wrapped.forward
    assert_close(wrapped(x), expected)
    assert explain(wrapped, x).winner == strategy
    with pytest.raises(AttributeError):
        del wrapped.forward


def test_an_own_forward_is_dispatched(strategy, forced, image):
    assert explain(forced(add_hook(nn.Conv2d(4, 4, 1))), image()).winner == strategy


def test_a_layer_whose_forward_is_replaced_later(forced, image):
    model, x = nn.Sequential(nn.Tanh()), image()
    fast = forced(model)
    fast(x)
    model[0].forward = lambda x: x.contiguous() * 2
    assert_close(fast(x), model(x), check_stride=True)


def test_a_shallow_copy_has_attributes_of_its_own():
    fast = dispatch(nn.Linear(2, 2))
    copy.copy(fast).eval()
    assert fast.training


def test_a_dispatched_method_follows_a_deep_copy(forced, image):
    model = nn.Conv2d(4, 4, 1, bias=False)
    model.forward = forced(model.forward)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(twin.weight)
        assert twin(image()).eq(0).all() and model(image()).ne(0).any()


class Scaled(nn.Module):
    def forward(self, x, scale=2.0):
        return x * scale


@pytest.mark.parametrize(
    "key",
    [
        lambda x, scale=2.0: x.dim() * scale,
        lambda t, s=2.0: t.dim() * s,
        lambda self, x, scale=2.0: x.dim() * scale,
        lambda net, t, s=2.0: t.dim() * s,
        lambda net, x=None, s=2.0: x.dim() * s,
        lambda *args, scale=2.0: args[1].dim() * (*args[2:], scale)[0],
    ],
)
def test_a_key_with_or_without_self(key, image):
    fast = dispatch(Scaled(), key=key, strategies=["native"])
    assert dict(explain(fast, image()).spec.fields)["key"] == "8.0"
    assert dict(explain(fast, image(), 3.0).spec.fields)["key"] == "12.0"


@pytest.mark.parametrize("own", [lambda x: x.tanh(), lambda self, x: x.tanh(), torch.tanh])
def test_an_implementation_with_or_without_self(own, image):
    fast, x = dispatch(nn.Tanh(), strategies=[own]), image()
    assert explain(fast, x).winner == own.__name__
    assert_close(fast(x), x.tanh())


def test_a_lazy_module_stays_dispatched(strategy, forced, image):
    fast = forced(nn.LazyConv2d(3, 1))
    fast(image())
    assert not isinstance(fast, nn.LazyConv2d) and explain(fast, image()).winner == strategy


def test_a_module_that_is_parametrized_later_can_be_copied(forced, image):
    fast, x = nn.utils.parametrizations.weight_norm(forced(nn.Conv2d(4, 3, 1))), image()
    twin = copy.deepcopy(fast)
    assert_close(twin(x), fast(x))
    assert twin.bias is not fast.bias


def test_a_key_of_a_tensors_method_gets_the_tensor(image):
    fast = dispatch(torch.Tensor.norm, key=lambda x, order=2: x.dim(), strategies=["native"])
    assert dict(explain(fast, image(), 1).spec.fields)["key"] == "4"
