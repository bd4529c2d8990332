"""Code that must not run twice, and code whose values depend on the layout."""

import ctypes
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import autolayout
from autolayout import dispatch, explain
from autolayout.functions.strategies import STRATEGIES

CALLS = 0


def count_globally(x):
    global CALLS
    CALLS += 1
    return x * 2


def test_an_in_place_write_happens_once_in_the_callers_storage(forced):
    x, fast = torch.ones(32, 64).T, forced(lambda x, s: x.mul_(s))
    assert fast(x, 2) is x and x.eq(2).all()
    report = explain(fast, x, 2)
    assert x.eq(4).all()
    assert report.winner == "native" and "writes to an argument" in report.reason


@pytest.mark.parametrize("home", ["argument", "closure", "buffer"])
def test_an_accumulator_gathers_each_call_once(home, forced):
    total, holder = torch.zeros(1), torch.nn.Module()
    holder.register_buffer("total", total)
    function = {
        "argument": lambda x, acc: acc.add_(x.sum()),
        "closure": lambda x, _: total.add_(x.sum()) * 1,
        "buffer": lambda x, _: holder.total.add_(x.sum()) * 1,
    }[home]
    fast = forced(function)
    for length in (120, 121, 300):
        fast(torch.ones(2 * length)[::2], total if home == "argument" else None)
    assert total.item() == 541


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.data.add_(1),
        lambda x: torch.add(x, 1, out=x),
        lambda x: torch._foreach_add_([x], 1),
        lambda x: np.add(x.numpy(), 1, out=x.numpy()),
        lambda x: torch.from_numpy(x.numpy()).add_(1),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_indirect_writes_are_seen(write, inference, forced, image):
    with torch.inference_mode(inference):
        x, fast = image().zero_(), forced(lambda x: (write(x), x.sum())[1])
        fast(x)
        fast(x)
    assert x.eq(2).all()


def test_a_returned_view_is_one_of_the_argument(forced, image):
    x, fast = image(), forced(lambda x: (x.sum(), x[1]))
    for _ in range(2):
        assert fast(x)[1].data_ptr() == x[1].data_ptr()
    assert "view of an argument" in explain(fast, x).reason


def test_a_returned_weight_is_the_weight(forced, image):
    weight = torch.randn(3, 4).T
    assert forced(lambda x: (x + 1, weight))(image())[1] is weight


def test_python_state_changes_once_per_call(forced, image):
    log, table, thing, cell = [], {"n": [0]}, types.SimpleNamespace(n=0), 0

    def rebinding(x):
        nonlocal cell
        cell += 1
        return x * 2

    def nested(x):
        table["n"][0] += 1
        return x * 2

    def attribute(x):
        thing.n += 1
        return x * 2

    start, given = CALLS, []
    for function, extra, count in [
        (lambda x: log.append(1) or x * 2, (), lambda: len(log)),
        (lambda x, out: out.append(1) or x * 2, (given,), lambda: len(given)),
        (rebinding, (), lambda: cell),
        (nested, (), lambda: table["n"][0]),
        (attribute, (), lambda: thing.n),
        (lambda x: count_globally(x), (), lambda: CALLS - start),
    ]:
        fast = forced(function)
        fast(image(), *extra)
        assert count() == 1
        assert "Python state" in explain(fast, image(), *extra).reason
        assert count() == 2


def test_iterators_and_other_generators_advance_once(forced, image):
    numbers, x = iter(range(9)), image()
    assert_close(forced(lambda x: x + next(numbers))(x), x)
    assert next(numbers) == 1
    random.seed(0)
    drawn = [random.random(), random.random()]
    random.seed(0)
    assert_close(forced(lambda x: x * random.random())(x), x * drawn[0])
    assert random.random() == drawn[1]


def test_an_opaque_argument_is_left_alone(forced, image):
    class Cache:
        length = 0

    def step(x, cache):
        cache.length += 1
        return x * 2

    cache = Cache()
    report = explain(forced(step), image(), cache)
    assert cache.length == 1 and report.winner == "native" and "Cache" in report.reason


def test_a_training_step_inside_the_function_happens_once(forced, image):
    weight, x = torch.ones(5, requires_grad=True), image()
    forced(lambda x: (x * weight).sum().backward())(x)
    assert_close(weight.grad, x.sum((0, 1, 2)))


def test_random_numbers_are_those_of_the_plain_call(strategy, forced, image):
    own = torch.Generator()

    def function(x):
        return F.dropout(x, 0.5) + torch.rand(5, generator=own)

    def run(call):
        torch.manual_seed(1), own.manual_seed(2)
        return call(x), call(x), torch.get_rng_state(), own.get_state()

    x, fast = image(), forced(function)
    assert_close(run(fast), run(function))
    makes_copies = strategy not in ("compiled", "graph", "operators")
    assert explain(fast, x).winner == ("native" if makes_copies else strategy)


def test_a_rate_that_turns_dropout_on_later(forced, image):
    fast, x = forced(lambda x, rate: F.dropout(x * 2, rate)), image()
    fast(x, 0.0), fast(x, 0.0)
    torch.manual_seed(1)
    got = fast(x, 0.5), torch.get_rng_state()
    torch.manual_seed(1)
    assert_close(got, (F.dropout(x * 2, 0.5), torch.get_rng_state()))


def test_an_attribute_is_not_taken_for_a_global(strategy, forced, image):
    namespace = {"__name__": "script", "log": iter(())}
    assert explain(forced(eval("lambda x: x.exp().log()", namespace)), image()).winner == strategy


def test_a_late_write_to_a_large_inference_tensor_happens_once(forced):
    def function(x):
        return x.mul_(2) if x[0, 0, 0, 0] > 50 else x.sum(0)

    with torch.inference_mode():
        fast, x = forced(function), torch.randn(2, 4, 256, 256).mT
        fast(x)
        assert fast(x.fill_(100)) is x and x.eq(200).all()


def test_as_strided_rules_out_copies(layout_strategy, image):
    x = image()
    fast = dispatch(lambda x: x.as_strided((4,), (2,)) * 2, strategies=[layout_strategy])
    assert_close(fast(x), x.as_strided((4,), (2,)) * 2)
    assert "as_strided" in explain(fast, x).rows()[-1]["reason"]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("ending", ["sum", "itself", "view"])
def test_a_write_for_some_inputs_only(ending, inference, strategy, forced, image):
    log, total = [], torch.zeros(1)

    def function(x):
        if x[0, 0, 0, 0] > 50:
            log.append(1), total.add_(1), x.mul_(2)
            return {"sum": x.sum(0), "itself": x, "view": x[0]}[ending]
        return x.sum(0)

    with torch.inference_mode(inference):
        fast, x = forced(function), image()
        assert explain(fast, x).winner == strategy
        for calls in (1, 2):
            x.fill_(100)
            result = fast(x)
            assert x.eq(200).all() and len(log) == total.item() == calls
            assert (result.data_ptr() == x.data_ptr()) == (ending != "sum")
    if STRATEGIES[strategy].copies:
        assert "dropped" in explain(fast, image()).reason


def test_a_run_that_cannot_be_undone_is_completed(layout_strategy, image):
    large = torch.zeros(1 << 19)

    def function(x):
        if x[0, 0, 0, 0] > 50:
            large.add_(1), x.mul_(2)
        return x + 1

    fast, x = dispatch(function, strategies=[layout_strategy]), image()
    fast(x)
    assert_close(fast(x.fill_(100)), x + 1, check_stride=True)
    assert x.eq(200).all() and large.eq(1).all()


def test_a_result_that_no_longer_fits_is_made_again(forced, image):
    def function(x):
        return x.mT * 2 if x[0, 0, 0, 0] > 50 else x.sum(1)

    fast, x = forced(function), image()
    fast(x)
    assert_close(fast(x.fill_(100)), function(x), check_stride=True)


def test_errors_reach_the_user_and_leave_the_plan(strategy, forced, image):
    def function(x):
        if x[0, 0, 0, 0] > 50:
            raise KeyError("too large")
        return x * 2

    fast = forced(function)
    for _ in range(2):
        with pytest.raises(KeyError, match="too large") as caught:
            fast(image().fill_(100))
        assert caught.value.__context__ is None
        assert explain(fast, image()).winner == strategy


@pytest.mark.parametrize("mode", ["tune", "frozen"])
def test_torchs_stride_error_gets_a_copy(mode, forced, image):
    x, fast = image(), forced(lambda x: x.view(-1) * 2)
    with autolayout.configure(mode=mode):
        for _ in range(2):
            assert_close(fast(x), x.reshape(-1) * 2)
        expected = x + 1
        forced(lambda x: x.view(-1).add_(1))(x)
        assert_close(x, expected)


@pytest.mark.parametrize("mode", ["tune", "frozen", "off"])
def test_a_stride_error_stays_after_an_effect_and_when_off(mode, image):
    total = torch.zeros(1)
    function = (lambda x: x.view(-1)) if mode == "off" else (lambda x: total.add_(1) + x.view(-1))
    with autolayout.configure(mode=mode), pytest.raises(RuntimeError, match="view size"):
        dispatch(function)(image())
    assert total.item() == (mode != "off")


@pytest.mark.parametrize("mode", ["tune", "frozen"])
def test_contiguous_alone_serves_kernels_that_cannot_take_strides(mode, image):
    seen = []

    def asserting(x):
        assert x.is_contiguous()
        return x * 2

    def blind(x):
        out = torch.empty(x.shape)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), out.nbytes)
        return out * 2

    def recording(x):
        seen.append(x.is_contiguous())
        return x * 2

    with autolayout.configure(mode=mode):
        for kernel in (asserting, blind, recording):
            fast = dispatch(kernel, strategies=["contiguous"])
            for x in (image(), image(), torch.randn(5).expand(4096, 5)):
                assert_close(fast(x), x * 2)
    assert seen == [True] * 3


def with_dropout(middle, head):
    layers = [nn.Conv2d(4, 4, 3), middle, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head]
    return nn.Sequential(*layers, nn.Linear(4, 3)).train()


def assert_draws_alike(fast, plain, x):
    outcomes = []
    for function in (fast, plain):
        torch.manual_seed(5)
        outcomes.append((function(x), torch.get_rng_state()))
    assert_close(*outcomes)


@pytest.mark.parametrize(
    ("middle", "winner"),
    [(nn.ReLU(), "channels_last"), (nn.Dropout2d(), "channels_last"), (nn.Dropout(), "native")],
)
def test_dropout_rules_out_only_the_layouts_that_it_would_see(middle, winner):
    model, x = with_dropout(middle, nn.Dropout()), torch.randn(8, 4, 6, 6)
    fast = dispatch(model, strategies=["channels_last"])
    for _ in range(3):
        assert_draws_alike(fast, model, x)
    assert explain(fast, x).winner == winner


def test_a_dropout_that_is_switched_on_later_gets_the_plain_call():
    model, x = with_dropout(nn.Dropout(0.0), nn.Dropout()), torch.randn(8, 4, 6, 6)
    fast = dispatch(model, strategies=["channels_last"])
    assert explain(fast, x).winner == "channels_last"
    model[1].p = 0.5
    assert_draws_alike(fast, model, x)
