"""Long-running processes, and the runs that follow them."""

import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import autolayout
from autolayout import AutolayoutWarning, dispatch, explain, settings
from autolayout.engine.dispatcher import replace_plan
from autolayout.engine.plan import Choice, Decision
from autolayout.functions.call import FunctionCall
from autolayout.functions.callee import Callee


def function(x):
    return (x * 2).cumsum(1)


def test_threads_share_one_tuning(forced, image):
    fast, inputs, before = forced(function), [image() for _ in range(24)], autolayout.stats().tuned
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(fast, inputs))
    assert_close(results, list(map(function, inputs)), check_stride=True)
    assert autolayout.stats().tuned == before + 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_uses_plans_and_tunes(layout_strategy, image):
    def child():
        torch.set_num_threads(1)  # As a DataLoader's worker does.
        for x in (image(), image(c=9)):
            assert_close(fast(x), function(x), check_stride=True)

    fast = dispatch(function, strategies=[layout_strategy])
    fast(image())
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_thousands_of_shapes_stay_bounded(monkeypatch):
    monkeypatch.setattr(FunctionCall, "max_tunings", 4)
    fast, before = dispatch(function, strategies=["contiguous"]), autolayout.stats().tuned
    with pytest.warns(AutolayoutWarning, match=r"x\.sizes keeps changing") as warnings:
        for size in range(2, 2500):
            fast(torch.ones(2, size).T)
    assert len(warnings) == 1 and autolayout.stats().tuned == before + 4
    assert len(fast._autolayout.dispatched.bindings) <= 2048


@pytest.mark.parametrize("needs_grad", [False, True])
def test_no_tensor_or_module_is_kept_alive(needs_grad, strategy, forced, image):
    model, x = forced(torch.nn.Conv2d(4, 4, 1)), image().requires_grad_(needs_grad)
    gc.disable()
    try:
        with torch.set_grad_enabled(needs_grad):
            references = [weakref.ref(t.untyped_storage()) for t in (x, model(x), model(x))]
        references.append(weakref.ref(model.weight))
        del x, model
        if strategy == "compiled":
            gc.collect()  # Dynamo leaves cycles behind.
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_a_compiled_plan_compiles_twice_for_its_whole_bucket(graphs):
    fast = dispatch(function, strategies=["compiled"])
    for rows, columns in [(40, 40), (50, 50), *((n, 97 - n) for n in range(33, 64))]:
        x = torch.randn(rows, columns)
        assert_close(fast(x), function(x))
    assert len(graphs) == 2


def test_more_specs_than_dynamo_allows_one_function_are_all_compiled(graphs):
    fast = dispatch(function, strategies=["compiled"])
    for power in range(10):
        fast(torch.randn(3, 2 << power))
    assert len(graphs) == 10


def test_real_compilation_keeps_strides_and_random_numbers(inductor, image):
    def noisy(x):
        return torch.nn.functional.dropout(x.sin() * 2, 0.5)

    fast, x = dispatch(noisy, strategies=["compiled"]), image()
    torch.manual_seed(1)
    got = fast(x), fast(x)
    torch.manual_seed(1)
    assert_close(got, (noisy(x), noisy(x)), check_stride=True)
    assert explain(fast, x).winner == "compiled"


def test_a_bad_index_raises_as_it_would_without_us():
    fast = dispatch(lambda table, rows: table.index_select(0, rows) + 1)
    table, rows = torch.randn(64, 500).T, torch.randint(500, (4000,))
    assert "bad index" in explain(fast, table, rows).rows()[-1]["reason"]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        fast(table, rows - 1)


def test_without_a_compiler_compiled_is_dropped_with_a_reason(monkeypatch, image):
    dispatch(function, strategies=["compiled"])(image())
    monkeypatch.setenv("CXX", "no-such-compiler")
    fast = dispatch(function, strategies=["compiled"])
    assert "no C++ compiler" in explain(fast, image(c=9)).rows()[-1]["reason"]
    with pytest.warns(AutolayoutWarning, match="no C.. compiler"):
        assert explain(fast, image()).winner == "native"


@pytest.mark.parametrize(
    "choice",
    [
        Choice("os.system"),
        Choice("reordered", {"surprise": 1}),
        Choice("reordered", {"copies": {"x": [0, 0, 1, 2]}, "outputs": []}),
        Choice("reordered", {"copies": {"y": [0, 1]}, "outputs": []}),
        Choice("reordered", {"copies": {}, "outputs": [{"dtype": 3}]}),
        Choice("reordered"),
    ],
)
def test_a_damaged_plan_costs_a_warning(choice, image):
    x = image()
    spec = explain(dispatch(function, strategies=["reordered"]), x).spec
    replace_plan(spec, settings.current(), Decision(choice, "damaged"))
    with pytest.warns(AutolayoutWarning, match="cannot be used"):
        assert_close(dispatch(function, strategies=["reordered"])(x), function(x))


SCRIPT = """
    import sys, torch, autolayout

    def helper(x):
        return {}

    fast = autolayout.dispatch(lambda x: helper(x), strategies=["reordered"])
    x = torch.randn(64, 64)
    torch.testing.assert_close(fast(x), helper(x))
    stats = autolayout.stats()
    print(stats.tuned, stats.loaded, "torch._dynamo" in sys.modules)
"""


def test_the_next_run_starts_warm_unless_a_helper_was_edited():
    def run(body):
        command = [sys.executable, "-c", textwrap.dedent(SCRIPT).format(body)]
        return subprocess.check_output(command, text=True).split()

    assert run("x * 2")[:2] == ["1", "0"]
    assert run("x * 2  # A comment is no edit.") == ["0", "1", "False"]
    assert run("x * x.stride(0)")[:2] == ["1", "0"]


@torch.no_grad()
def test_where_the_plain_call_wins_a_new_size_needs_no_spec(prefer, monkeypatch):
    prefer("native")
    fast, described = dispatch(model := torch.nn.LayerNorm(8).eval()), []
    for rows in range(130, 160):
        fast(torch.randn(rows, 8))
    describe = Callee.describe
    monkeypatch.setattr(Callee, "describe", lambda *x: described.append(1) or describe(*x))
    for x in [torch.randn(rows, 8) for rows in range(160, 250)]:
        assert_close(fast(x), model(x))
    assert len(described) < 45
    tuned = autolayout.stats().tuned
    fast(torch.randn(5000, 8))
    assert autolayout.stats().tuned == tuned + 1
