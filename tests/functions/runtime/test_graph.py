"""The autograd graph around a result: between outputs, hooks, and what backward saved."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import autolayout
from autolayout import dispatch, explain


def features_and_score(x):
    y = x * 3
    return y, (y * y).sum()


def view_and_score(x):
    y = (x * 3).transpose(0, 1)
    return y, (y * y).sum()


def leaf_and_score(x):
    y = (x * 3).detach().requires_grad_()
    return y, (y * y).sum()


def with_a_hook(x):
    y = x * 3
    y.register_hook(lambda gradient: gradient * 5)
    return y, x.sum()


def view_with_a_hook(x):
    y = (x * 3).transpose(0, 1)
    y.register_hook(lambda gradient: gradient * 5)
    return y, x.sum()


def gradient_at_features(function, x):
    features, score = function(x)
    features.retain_grad()
    (score + features.sum()).backward()
    return features.grad


FUNCTIONS = [features_and_score, view_and_score, leaf_and_score, with_a_hook, view_with_a_hook]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_gradient_at_an_output(function, forced, image, aot):
    fast, x = forced(function), image().requires_grad_()
    for _ in range(2):
        assert_close(gradient_at_features(fast, x), gradient_at_features(function, x))
        assert fast(x)[0].stride() == function(x)[0].stride()


def test_standing_down_gives_its_reason(image, aot):
    x = image().requires_grad_()
    for strategy, words in [("channels_last", "computed from"), ("compiled", "autograd graph")]:
        report = explain(dispatch(features_and_score, strategies=[strategy]), x)
        assert report.winner == "native" and words in report.rows()[-1]["reason"]


def test_outputs_side_by_side_keep_the_gain(strategy, forced, image, aot):
    fast = forced(lambda x: (x.sin(), x.cos()))
    assert explain(fast, image().requires_grad_()).winner == strategy


def test_a_dependence_that_appears_later(forced, image, aot):
    def function(x):
        y = x * 3
        return y, ((y if x[0, 0, 0, 0] > 50 else x) * 2).sum()

    fast = forced(function)
    fast(image().requires_grad_())
    x = image().fill_(100).requires_grad_()
    assert_close(gradient_at_features(fast, x), torch.full_like(x, 3))


def test_retain_grad_inside_the_function(forced, image, aot):
    def function(x):
        y = x * 3
        y.retain_grad()
        return y

    fast, x = forced(function), image().requires_grad_()
    for _ in range(2):
        y = fast(x)
        y.sum().backward()
        assert_close(y.grad, torch.ones_like(y))


def test_retain_grad_on_an_argument_that_is_no_leaf(layout_strategy, image):
    fast = dispatch(lambda x: (x.retain_grad(), x * 3)[1], strategies=[layout_strategy])
    fast(image().requires_grad_())
    hidden = image().requires_grad_() * 2
    fast(hidden).sum().backward()
    assert_close(hidden.grad, torch.full_like(hidden, 3))


def test_double_backward_reaches_an_output_that_was_saved(layout_strategy, image):
    fast, x = dispatch(torch.exp, strategies=[layout_strategy]), image().requires_grad_()
    y = fast(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), y)[0], torch.ones_like(y))
    assert explain(fast, x).winner == layout_strategy


def raises_in_backward(function, x, changed):
    hidden = x * 2
    result = function(hidden)
    (hidden if changed == "argument" else result).mul_(2)
    try:
        result.sum().backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return True
    return False


@pytest.mark.parametrize(
    ("function", "changed", "raises"),
    [
        (torch.sin, "argument", True),
        (torch.sin, "result", False),
        (torch.exp, "argument", False),
        (torch.exp, "result", True),
        (lambda x: x.exp().transpose(0, 1), "result", True),
        (lambda x: (x + 1) * x.data, "argument", False),
        # The plain call saves a copy of its own here.
        (lambda x: x.reshape(-1).sin(), "argument", False),
    ],
)
@pytest.mark.parametrize("stored", [False, True])
def test_a_change_to_what_backward_saved(function, changed, raises, stored, layout_strategy, image):
    fast, x = dispatch(function, strategies=[layout_strategy]), image().requires_grad_()
    assert explain(fast, x).winner == layout_strategy
    if stored:
        fast = dispatch(function, strategies=[layout_strategy])
    assert raises_in_backward(function, x, changed) == raises
    assert raises_in_backward(fast, x, changed) == raises


def test_a_stored_plan_updates_buffers_once(layout_strategy, image):
    norm, x = nn.BatchNorm2d(4), image()
    for calls in (1, 2):
        dispatch(lambda x: norm(x), strategies=[layout_strategy])(x)
        assert norm.num_batches_tracked == calls
    assert_close(norm.running_mean, 0.19 * x.mean((0, 2, 3)))


def test_an_inference_tensor_cannot_be_saved(layout_strategy, image):
    weight = torch.randn(5, requires_grad=True)
    fast = dispatch(lambda x: x * weight, strategies=[layout_strategy])
    fast(image())
    with torch.inference_mode():
        x = image()
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        fast(x)


@pytest.mark.parametrize("function", [features_and_score, with_a_hook])
@pytest.mark.parametrize("mode", ["tune", "off"])
def test_contiguous_results_stay_in_the_graph(function, mode, forced, image, aot):
    fast, x = forced(function, layout="contiguous"), image().requires_grad_()
    with autolayout.configure(mode=mode):
        assert fast(x)[0].is_contiguous()
        assert_close(gradient_at_features(fast, x), gradient_at_features(function, x))


def test_a_view_that_cannot_be_made_contiguous_says_so(image):
    fast = dispatch(view_and_score, strategies=["native"], layout="contiguous")
    x = image().requires_grad_()
    with pytest.warns(autolayout.AutolayoutWarning, match="keeps its strides"):
        assert_close(gradient_at_features(fast, x), gradient_at_features(view_and_score, x))


def test_making_results_contiguous_leaves_the_callers_tensors(image):
    hidden = image().requires_grad_() * 2
    strides = hidden.stride()
    assert dispatch(lambda x: x, layout="contiguous")(hidden).is_contiguous()
    assert hidden.stride() == strides


def test_a_result_with_gaps_keeps_them(forced, image):
    x = torch.randn(2, 4, 6, 10)[..., ::2]
    for function in (lambda x: x.slice_scatter(x * 2), lambda x: F.relu(x)[:, 1:]):
        assert_close(forced(function)(x), function(x), check_stride=True)


def test_required_copies_keep_the_check_of_what_backward_saved(image):
    def kernel(x):
        assert x.is_contiguous()
        return x.sin()

    fast = dispatch(kernel, strategies=["contiguous"])
    assert raises_in_backward(fast, image().requires_grad_(), "argument")
    assert not raises_in_backward(fast, image().requires_grad_(), "result")
