"""What a tensor carries beside its values, and a copy would not."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import autolayout
from autolayout import dispatch, explain


def test_an_attribute_of_an_argument(strategy, forced, image):
    fast, x = forced(lambda x: x * getattr(x, "scale", 1.0)), image()
    fast(x)
    x.scale = 3.0
    for mode in ("tune", "strict"):
        with autolayout.configure(mode=mode):
            assert_close(fast(x), x * 3)
    assert "'scale'" in explain(fast, x).reason
    assert explain(fast, image()).winner == strategy


def test_required_copies_carry_attributes_both_ways(image):
    def function(x):
        y = x.view(-1) * x.scale
        x.seen = True
        return y

    x = image()
    x.scale = 3.0
    assert_close(dispatch(function)(x), x.reshape(-1) * 3)
    assert x.seen


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("layout", ["same", "contiguous"])
def test_an_attribute_of_a_result(late, layout, forced, image):
    def function(x):
        y = x * 2
        if x[0, 0, 0, 0] > 50:
            y.tag = "mine"
        return y

    fast = forced(function, layout=layout)
    if late:
        fast(image())
    assert fast(image().fill_(100)).tag == "mine"


@pytest.mark.parametrize("late", [False, True])
def test_an_attribute_that_the_function_sets(late, forced, image):
    def function(x):
        if x[0, 0, 0, 0] > 50:
            x.calls = getattr(x, "calls", 0) + 1
        return x * 2

    fast, x = forced(function), image().fill_(100)
    if late:
        fast(image())
    fast(x)
    assert x.calls == 1


def test_the_conjugate_bit_of_a_result(layout_strategy, image):
    fast, x = dispatch(lambda x: (x * 1j).conj(), strategies=[layout_strategy]), image()
    assert fast(x).is_conj() and explain(fast, x).winner == layout_strategy
    assert_close(fast(x), (x * 1j).conj(), check_stride=True)


def test_the_lazy_bits_of_an_argument(forced, image):
    fast = forced(lambda x: x * (2 if x.is_conj() or x.is_neg() else 1))
    z = image() * (1 + 1j)
    for usual, lazy in [(z, z.conj()), (z.imag, z.conj().imag)]:
        fast(usual)
        assert_close(fast(lazy), lazy * 2)


@pytest.mark.parametrize(
    ("function", "usual", "special"),
    [
        (lambda x: x * (1 + x.is_shared()), torch.clone, lambda x: x.clone().share_memory_()),
        (
            lambda x: x * (1 + x.is_leaf),
            lambda x: x.detach().requires_grad_() * 1,
            lambda x: x.detach().requires_grad_(),
        ),
        (
            lambda x: x * (1 + isinstance(x, nn.Parameter)),
            torch.clone,
            lambda x: nn.Parameter(x, requires_grad=False),
        ),
    ],
    ids=["shared", "leaf", "parameter"],
)
def test_a_question_that_a_copy_answers_otherwise(function, usual, special, layout_strategy, image):
    fast, x = dispatch(function, strategies=[layout_strategy]), image()
    fast(usual(x))
    assert_close(fast(special(x)), x * 2)


def test_gradients_that_the_function_turns_on(layout_strategy, image):
    fast = dispatch(torch.enable_grad()(lambda x: x * 2), strategies=[layout_strategy])
    with torch.no_grad():
        fast(image())
        assert fast(image().requires_grad_()).requires_grad


def test_a_result_in_shared_memory(layout_strategy, image):
    assert dispatch(lambda x: (x * 2).share_memory_(), strategies=[layout_strategy])(
        image()
    ).is_shared()


@pytest.mark.parametrize("how", ["is", "key", "address"])
def test_an_argument_that_is_also_captured(how, layout_strategy, image):
    special = image()
    table = {special: 2}
    function = {
        "is": lambda x: x * (2 if x is special else 1),
        "key": lambda x: x * table.get(x, 1),
        "address": lambda x: x * (2 if x.data_ptr() == special.data_ptr() else 1),
    }[how]
    fast = dispatch(function, strategies=[layout_strategy])
    assert explain(fast, image()).winner == layout_strategy
    assert_close(fast(special), special * 2)
    report = explain(fast, special)
    assert report.winner == "native" and "shares memory" in report.reason
    assert explain(fast, image()).winner == layout_strategy


def test_a_late_write_through_another_argument(layout_strategy, image):
    def function(x, part):
        if part[0] > 50:
            part.zero_()
        return x * 2

    fast, x = dispatch(function, strategies=[layout_strategy]), image().fill_(100)
    fast(image(), image()[0, 0, :, 0])
    assert_close(fast(x, x[0, 0, :, 0]), x * 2)
    assert x[0, 0, :, 0].eq(0).all()


def test_parts_of_one_tensor_are_still_copied(layout_strategy, image):
    fast = dispatch(lambda q, k: q * k, strategies=[layout_strategy])
    assert explain(fast, *image(c=8).chunk(2, 1)).winner == layout_strategy
