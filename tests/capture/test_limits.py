"""Captures do not run out unnoticed, and their work is bounded."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import autolayout
from autolayout import dispatch, explain, settings
from autolayout.capture import allowance, capture
from autolayout.engine.dispatcher import replace_plan
from autolayout.engine.plan import Decision
from autolayout.functions.recipe import Output, Recipe
from autolayout.functions.strategies import compiled, graph
from tests.capture.running import Captured
from tests.graph.forcing import forced


@pytest.fixture(autouse=True)
def programs():
    with forced("torch", compiled=False) as ran:
        yield ran


class Scaled(nn.Linear):
    def __init__(self, scale=2.0):
        super().__init__(4, 4)
        self.scale = scale

    def forward(self, x):
        return super().forward(x) * self.scale


class Steps(nn.Linear):
    def forward(self, x):
        state = x[0]
        for at in range(x.shape[0]):
            state = super().forward(state + x[at]).tanh()
        return state


def test_each_model_of_a_class_gets_a_graph(programs):
    x = torch.randn(3, 4)
    for number in range(allowance.FREE_CAPTURES + 2):
        model = Scaled(number + 0.5)  # It may lie where the last one did.
        fast = dispatch(model, strategies=["graph"])
        fast(x), programs.clear()
        assert_close(fast(x), model(x))
        assert programs


def test_state_that_keeps_changing_stops_captures_and_explain_says_so(monkeypatch):
    model, x = Scaled(), torch.randn(3, 4)
    fast = dispatch(model, strategies=["graph"])
    monkeypatch.setattr(allowance, "REPAYMENT", 1e9)
    monkeypatch.setattr(allowance, "FREE_CAPTURES", 3)
    winners = []
    for scale in (2, 3, 4, 5, 2):
        model.scale = scale
        assert_close(fast(x), model(x))
        winners.append(explain(fast, x))
    assert [report.winner == "graph" for report in winners] == [True, True, True, False, True]
    assert "captured 3 times" in winners[3].reason and "layers" not in winners[3].details


def test_state_that_has_come_to_rest_is_captured_again(monkeypatch):
    monkeypatch.setattr(allowance, "REPAYMENT", 1e-9)  # One call without a graph repays.
    monkeypatch.setattr(allowance, "FREE_CAPTURES", 1)
    captured, x, graphs = Captured(lambda x, scale: x * scale), torch.ones(2), []
    for scale in (2.0, 3.0, 3.0):
        assert torch.equal(captured(x, scale), x * scale)
        graphs.append(captured.outcome.graphs)
    assert graphs == [1, 0, 1]


def test_dynamos_own_limits_do_not_apply(monkeypatch):
    monkeypatch.setattr(capture, "_MAX_VARIANTS", 3)
    captured, x = Captured(lambda x, scale: x * scale), torch.ones(2)
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        for scale in (2.0, 3.0, 4.0, 5.0, 2.0):
            assert torch.equal(captured(x, scale), x * scale) and captured.outcome.graphs
    assert len(captured.graphs) == 5  # The first was dropped with the other two.


def test_one_capture_serves_other_sizes_of_views_and_returns_the_argument_itself():
    captured, whole = Captured(lambda x: (x, x.sin())), torch.randn(20, 9)
    for x in (whole[2:5, :4], whole[1:8, :6], torch.randn(30, 9)[:11, 2:7]):
        same, sines = captured(x)
        assert same is x and torch.equal(sines, x.sin())
    assert len(captured.graphs) == 1


def test_a_loop_over_a_length_is_not_captured_for_each(force, strategy):
    model = Steps(4, 4)
    fast, stats = force(model), torch._dynamo.utils.counters["stats"]
    assert explain(fast, torch.randn(5, 2, 4)).winner == strategy
    fast(torch.randn(6, 2, 4))  # The bucket's one dynamic compilation.
    before = stats["unique_graphs"]
    for length in (7, 8):
        x = torch.randn(length, 2, 4)
        assert_close(fast(x), model(x))
        report = explain(fast, x)
        assert report.winner != strategy and "fixes a size" in report.reason
    assert stats["unique_graphs"] == before
    assert explain(fast, torch.randn(5, 2, 4)).winner == strategy


@pytest.mark.parametrize(
    ("function", "captures"),
    [(lambda x: x + 1 if len(x) == 5 else x * 2, [1, 0, 1, 1]), (sum, [1, 0, 1, 0, 0])],
    ids=["singled out", "loop"],
)
def test_a_fixed_size_gets_one_more_try_once_that_is_repaid(function, captures, monkeypatch):
    monkeypatch.setattr(allowance, "REPAYMENT", 1e-9)
    captured = Captured(lambda x: function(x))
    for length, graphs in enumerate(captures, 5):
        x = torch.arange(float(length))
        assert torch.equal(captured(x), function(x)) and captured.outcome.graphs == graphs
    assert len(captured.graphs) == 2


def test_a_block_is_captured_for_the_width_of_each_stage(monkeypatch):
    monkeypatch.setattr(allowance, "REPAYMENT", 1e9)
    stages = [nn.Linear(width, width + 2) for width in (4, 6, 8, 10)]

    def block(stage, x):
        return stage(x).tanh()

    def function(x):
        for stage in stages:
            torch._dynamo.graph_break()
            x = block(stage, x)
        return x

    captured, x = Captured(function), torch.randn(3, 4)
    assert_close(captured(x), function(x))
    assert captured.outcome.graphs == len(stages) and not captured.outcome.refusals


def test_calls_that_arrive_together_share_a_capture():
    together, effects, x = threading.Barrier(6), torch.zeros(6), torch.ones(2)
    captured = Captured(lambda x, count: x.sin() * count.add_(1))

    def serve(at):
        together.wait()
        return captured(x, effects[at])

    with ThreadPoolExecutor(6) as pool:
        assert all(torch.equal(result, x.sin()) for result in pool.map(serve, range(6)))
    # A thread may look again just before Dynamo has filed the first capture.
    assert len(captured.graphs) <= 3 and effects.tolist() == [1] * 6


def test_explain_tells_of_a_global_hook(force, strategy):
    fast, x = force(Scaled()), torch.randn(3, 4)
    fast(x)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert explain(fast, x).winner != strategy


@pytest.mark.parametrize(
    ("body", "reason"),
    [(lambda x, n: x.sin(), "more than 20 operators"), (lambda x, n: x, "too much Python")],
)
def test_a_trace_ends_at_its_bound_and_is_not_tried_again(body, reason):
    def function(x, rounds):
        for n in range(rounds):
            x = body(x, n)
        return x + 1

    captured, x = Captured(function, limit=20), torch.ones(2)
    counts = torch._dynamo.utils.counters["frames"]
    before = counts["total"]
    for _ in range(2):
        assert torch.equal(captured(x, 5000), function(x, 5000))
        assert not captured.graphs and reason in captured.outcome.why_no_graph()
    assert counts["total"] == before + 1


def test_the_bound_holds_for_all_graphs_of_a_call():
    def part(x):
        return x.sin().cos().sin().cos()

    def function(x):
        x = part(x)
        torch._dynamo.graph_break()
        return part(x)

    captured, x = Captured(function, limit=6), torch.ones(2)
    assert torch.equal(captured(x), function(x))
    assert len(captured.graphs) == 1 and captured.outcome.refusals


def test_a_long_function_is_captured_only_on_request(monkeypatch, force, strategy):
    for module in (graph, compiled):
        monkeypatch.setattr(module, "_MAX_OPERATORS", 10)
    model, x = Steps(4, 4), torch.randn(5, 2, 4)
    rows = {row["candidate"]: row for row in explain(dispatch(model), x).rows()}
    assert rows[strategy]["reason"] == "it has more than 10 operators"
    assert explain(force(model), x).winner == strategy


def test_a_stored_plan_is_bounded_too(monkeypatch, strategy):
    for module in (graph, compiled):
        monkeypatch.setattr(module, "_MAX_OPERATORS", 10)
    model, x = Steps(4, 4), torch.randn(5, 2, 4)
    recipe = Recipe(outputs=(Output("torch.float32", False, 0, (0, 1), (0, 1)),))
    with autolayout.configure(mode="frozen"):
        spec = explain(dispatch(model), x).spec
        replace_plan(spec, settings.current(), Decision(recipe.choice(strategy), "stored"))
        report = explain(fast := dispatch(model), x)
        assert_close(fast(x), model(x))
    assert report.source == "cache" and report.winner != strategy
    assert "more than 10 operators" in report.reason
