"""What a program hands to its caller, and what programs share."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.program.call import named
from tests.graph.forcing import FEW, Net, forced
from tests.operators.forcing import assert_same

PARTS = {
    "start": lambda y, n: y[:, :n],
    "end": lambda y, n: y[:, -n:],
    "narrowed": lambda y, n: y.narrow(1, 0, n),
    "expanded": lambda y, n: y[:, 1:2].expand_as(y),
}


def compiled(function, **options):
    return torch.compile(function, backend="autolayout", **options)


@pytest.mark.parametrize("way", FEW, ids=str)
@pytest.mark.parametrize("name", PARTS)
def test_a_view_that_was_as_large_as_its_base_when_it_was_captured(name, way):
    net = Net(lambda m, x, n: PARTS[name](m.layer(x), n), layer=nn.Linear(24, 16))
    fast, x = compiled(net), torch.randn(3, 10, 24)
    with forced(*way):
        for n in (4, 10, 5, 7):  # The second call is captured for any `n`.
            assert_same(fast(x, n), net(x, n), n)


def test_a_constant_follows_the_default_dtype():
    def function(x):
        return x + (torch.arange(200) * 0.29).long()

    fast, x = compiled(function), torch.zeros(200)
    with forced() as ran:
        before = fast(x)
        torch.set_default_dtype(torch.float64)
        try:
            got, want = fast(x), function(x)
        finally:
            torch.set_default_dtype(torch.float32)
    assert len(ran) == 2 and torch.equal(got, want) and not torch.equal(got, before)


def test_a_patched_function_does_not_outlast_its_patch(monkeypatch):
    real, x = F.softmax, torch.randn(3, 4)

    @torch.compiler.allow_in_graph
    @functools.wraps(real)
    def softmax(x, dim):
        return real(x * 5, dim)

    for function in (real, softmax, real):
        monkeypatch.setattr(F, "softmax", function)
        assert named(function).bound() is function
    with forced() as ran:
        assert torch.equal(compiled(lambda x: F.softmax(x + 1, -1))(x), real(x + 1, -1))
    assert ran


def test_a_function_without_a_name_goes_with_its_call():
    call = named(function := lambda: 3)
    alive = weakref.ref(function)
    assert call.bound()() == 3
    del call, function
    gc.collect()
    assert alive() is None


def test_what_a_custom_operator_returned_keeps_its_shape():
    kept = []

    @torch.library.custom_op("autolayout_tests::keep", mutates_args=())
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.append(x * 2)
        return kept[-1]

    keep.register_fake(torch.empty_like)
    x = torch.randn(3, 4)
    with forced() as ran:
        result = compiled(lambda x: keep(x + 1).view(-1))(x)
    assert ran and kept[-1].shape == (3, 4) and torch.equal(result, (2 * (x + 1)).view(-1))
    with torch.enable_grad():
        result.mul_(torch.ones(12, requires_grad=True))
