"""What other buckets spare a first sight."""

import itertools
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import autolayout
from autolayout.contraction.search import allowance
from autolayout.engine.neighbours import NEAR, Neighbour
from autolayout.engine.plan import Cause, Skip
from autolayout.functions.call import FunctionCall
from autolayout.functions.runtime.guard import Route
from autolayout.functions.strategies import STRATEGIES
from autolayout.graph.log import GraphLog
from autolayout.graph.runtime.bound import BoundGraph
from autolayout.graph.search.layer_times import LayerTimes
from autolayout.targets.cpu.kernels import toolchain
from tests.contraction.like_torch import assert_like_torch
from tests.marks import needs_compiler

MATMUL = "ij,jk->ik"


def is_guided(rows, inner=32, change=torch.clone, dtype=torch.float32):
    tensors = change(torch.randn(rows, inner, dtype=dtype)), torch.randn(inner, 32, dtype=dtype)
    report = autolayout.explain(MATMUL, *tensors)
    assert_like_torch(MATMUL, tensors)
    assert report.source == "tuned" and sum(row["seconds"] is not None for row in report.rows()) > 1
    return report.cause is Cause.GUIDED


def test_only_a_near_bucket_that_was_searched_guides():
    autolayout.configure(effort="quick")
    assert [is_guided(1 << n) for n in range(14, 19)] == [False, True, True, False, True]


def test_another_layout_dtype_or_effort_gets_its_own_search():
    autolayout.configure(effort="quick")
    assert not is_guided(64) and is_guided(128)
    assert not is_guided(256, change=lambda x: x.T.contiguous().T)
    assert not is_guided(256, dtype=torch.float64)
    with autolayout.configure(mode="retune"):
        assert not is_guided(128)
    with autolayout.configure(effort="normal"):
        assert not is_guided(32)


@needs_compiler
def test_buckets_share_their_kernels():
    before = len(toolchain.functions)
    for batch, length in itertools.product((512, 1024, 2048), (40, 80, 160)):
        tensors = torch.randn(batch, length, 3), torch.randn(batch, length)
        assert_like_torch("bij,bi->bj", tensors)
        if batch == 512 and length == 40:
            before = len(toolchain.functions)
    assert len(toolchain.functions) - before <= 4


@needs_compiler
def test_short_calls_stop_getting_new_kernels(monkeypatch):
    monkeypatch.setattr(allowance, "_spent", [1e9])
    monkeypatch.setattr(allowance, "SHORT_SECONDS", 1e9)
    monkeypatch.setattr(toolchain, "functions", {})
    tensors = torch.randn(9000, 3, 3), torch.randn(9000, 3)
    assert "has built many" in str(autolayout.explain("bij,bj->bi", *tensors))
    assert not toolchain.functions
    with autolayout.configure(effort="full"):
        assert autolayout.explain("bij,bj->bi", *tensors).source == "tuned" and toolchain.functions


def slow(x):
    time.sleep(0.003)
    return x + 1


def tried(report):
    return {row["strategy"] for row in report.rows() if row["seconds"] is not None} - {"native"}


def test_a_strategy_that_keeps_losing_is_no_longer_tried():
    fast = autolayout.dispatch(lambda x: x + 1, strategies=["native", slow])
    reports = [autolayout.explain(fast, torch.ones(1 << n)) for n in range(4, 10)]
    assert list(map(tried, reports)) == [{"slow"}] * 3 + [set()] * 3
    assert reports[-1].source == "tuned" and reports[-1].cause is Cause.ADOPTED
    assert Skip.KEEPS_LOSING in [row["reason"] for row in reports[-1].rows()]
    with autolayout.configure(effort="full"):
        assert tried(autolayout.explain(fast, torch.ones(1 << 10))) == {"slow"}


def test_losses_on_tiny_tensors_do_not_hide_a_gain_on_large_ones():
    autolayout.configure(effort="quick")
    fast = autolayout.dispatch(lambda x: functional.max_pool2d(x, 3, 2))
    for batch in (2, 4, 8):
        fast(torch.randn(batch, 2, 3, 3))
    assert "channels_last" in tried(autolayout.explain(fast, torch.randn(8, 64, 56, 56)))


def test_a_near_buckets_winner_races_alone():
    def add(x):
        return x + 1

    def slower(x):
        return slow(slow(x) - 1)

    fast = autolayout.dispatch(slow, strategies=["native", slower, add])
    first, second = (autolayout.explain(fast, torch.ones(size)) for size in (16, 32))
    assert (tried(first), tried(second), second.winner) == ({"add", "slower"}, {"add"}, "add")


def test_token_ids_are_not_raced_with_whole_passes():
    table = torch.randn(100, 8)
    fast = autolayout.dispatch(lambda ids: slow(table[ids]))
    report = autolayout.explain(fast, torch.randint(100, (64, 8)).T)
    assert not tried(report) and "too small to matter" in str(report)


def network():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).eval()


def explained(fast, model, rows):
    """The report of the first call with so many rows, whose result must be the plain one."""
    x = torch.randn(rows, 256)
    report = autolayout.explain(fast, x)
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    return report


def spoil_programs(monkeypatch):
    real = BoundGraph.__call__
    monkeypatch.setattr(BoundGraph, "__call__", lambda *args: [x + 1 for x in real(*args)])


def spoil_operators(monkeypatch):
    def bind(described, recipe):
        return Route(lambda *args: described.callee.function(*args) + 1)

    monkeypatch.setitem(STRATEGIES, "operators", replace(STRATEGIES["operators"], bind=bind))


@torch.no_grad()
def test_operators_are_adopted_only_within_their_reach(prefer):
    prefer(winner := "operators")
    autolayout.configure(effort="quick")
    fast = autolayout.dispatch(model := network(), strategies=["native", winner])
    searched, near, far = (explained(fast, model, rows) for rows in (256, 1024, 2048))
    assert {x.winner for x in (searched, near, far)} == {winner}
    assert (searched.cause, near.cause, far.cause) == (None, Cause.ADOPTED, None)
    assert (tried(near), tried(far)) == (set(), {winner}) and "not timed" in near.reason


@pytest.mark.parametrize(
    ("winner", "spoil", "sizes"),
    [("graph", spoil_programs, (4, 1)), ("operators", spoil_operators, (256, 512))],
)
@torch.no_grad()
def test_a_wrong_winner_is_not_adopted(winner, spoil, sizes, prefer, monkeypatch):
    prefer(winner)
    autolayout.configure(effort="quick")
    fast = autolayout.dispatch(model := network(), strategies=["native", winner])
    assert explained(fast, model, sizes[0]).winner == winner
    spoil(monkeypatch)
    wrong = explained(fast, model, sizes[1])
    assert (wrong.winner, wrong.cause) == ("native", Cause.GUIDED)
    assert [row["status"] for row in wrong.rows() if row["strategy"] == winner] == ["rejected"]


@pytest.mark.parametrize("rows", [8, 128])
@torch.no_grad()
def test_a_wrong_program_in_an_adopted_graph_never_makes_a_call(rows, prefer, monkeypatch):
    prefer("graph")
    autolayout.configure(effort="quick")
    fast = autolayout.dispatch(model := network(), strategies=["native", "graph"])
    assert explained(fast, model, 4).winner == "graph"
    spoil_programs(monkeypatch)
    report = explained(fast, model, rows)
    assert report.cause is Cause.ADOPTED and "its values differ" in report.details["layers"][0]


@torch.no_grad()
def test_a_function_that_has_an_effect_only_in_a_near_bucket_has_it_once(prefer):
    model, long_calls = network(), []

    def function(x):
        if len(x) > 256:
            long_calls.append(len(x))
        return model(x)

    prefer("operators")
    autolayout.configure(effort="quick")
    fast = autolayout.dispatch(function, strategies=["native", "operators"])
    assert autolayout.explain(fast, torch.randn(256, 256)).winner == "operators"
    assert autolayout.explain(fast, torch.randn(512, 256)).cause is Cause.LEFT_ALONE
    assert long_calls == [512]


@torch.no_grad()
def test_no_bucket_of_a_graph_waits_for_a_search(prefer, shared_kernels, monkeypatch):
    """Nor does the cap on a function's tunings end that."""
    prefer("graph")
    monkeypatch.setattr(FunctionCall, "max_tunings", 3)
    fast = autolayout.dispatch(model := network())
    assert explained(fast, model, 2).winner == "graph"
    monkeypatch.setattr(LayerTimes, "options", mock.Mock(side_effect=AssertionError("a search")))
    for rows in (4096, 8, 16, 64, 256, 1024):
        report = explained(fast, model, rows)
        assert (report.winner, report.cause, tried(report)) == ("graph", Cause.ADOPTED, set())
        assert "as captured" not in str(report.details["layers"])


@pytest.mark.parametrize("is_spoilt", [False, True])
@torch.no_grad()
def test_torch_compile_checks_the_graph_that_it_adopts(is_spoilt, prefer, monkeypatch):
    prefer("graph")
    autolayout.configure(effort="quick")
    torch.compiler.reset()
    compiled = torch.compile(model := network(), backend="autolayout", dynamic=True)
    compiled(torch.randn(64, 256))
    if is_spoilt:
        spoil_programs(monkeypatch)
    log, x = GraphLog(), torch.randn(128, 256)
    torch.testing.assert_close(log.record(lambda: compiled(x)), model(x), rtol=1e-4, atol=1e-4)
    (found,) = log.plans.values()
    outcome = found.decision.choice.strategy, found.decision.cause
    assert outcome == (("native", None) if is_spoilt else ("graph", Cause.ADOPTED))


@pytest.mark.parametrize(
    ("steps", "is_near"),
    [([2, 0], True), ([2, -2], True), ([-1, -1], True), ([2, 1], False), ([3, -3], False)],
)
def test_near_is_within_four_times_for_each_tensor_and_dimension(steps, is_near):
    assert Neighbour(None, None, [[0], steps]).is_within(NEAR) is is_near


@pytest.mark.parametrize("rows", [1, 8])  # The whole call is checked, or only its graph.
@torch.no_grad()
def test_the_checked_run_gives_the_callers_result(rows, prefer):
    prefer("graph")
    autolayout.configure(effort="quick")
    fast = autolayout.dispatch(network(), strategies=["native", "graph"])
    fast(torch.randn(4, 256))
    ran, real, x = [], BoundGraph.__call__, torch.randn(rows, 256)
    with mock.patch.object(BoundGraph, "__call__", lambda *args: ran.append(1) or real(*args)):
        first = fast(x)
    assert len(ran) == 1 and torch.equal(first, fast(x))


def test_a_winner_is_adopted_with_its_gradients_checked(prefer, monkeypatch):
    def bind(described, recipe):
        function = described.callee.function
        return Route(lambda *args: 2 * (y := function(*args)) - y.detach())

    prefer("operators")
    autolayout.configure(effort="quick")
    fast = autolayout.dispatch(model := network(), strategies=["native", "operators"])
    assert [explained(fast, model, rows).cause for rows in (256, 512)] == [None, Cause.ADOPTED]
    monkeypatch.setitem(STRATEGIES, "operators", replace(STRATEGIES["operators"], bind=bind))
    report = explained(fast, model, 128)
    assert report.winner == "native" and "in a gradient" in str(report)
