"""Which operators are tuned, how their plans are kept, and what callers see of it."""

import copy
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout.engine import dispatcher
from autolayout.engine.plan import Cause
from autolayout.errors import DeclinedError
from autolayout.operators.log import OperatorLog
from autolayout.operators.rules import relayout
from autolayout.support.tables import forget_bindings
from autolayout.targets.cpu.kernels import compiler
from tests.marks import has_torchscript
from tests.operators.forcing import forced

X = torch.randn(40, 40, 40, generator=torch.Generator().manual_seed(1))


def met(work):
    """The names of the operators that had plans in this thread."""
    log = OperatorLog()
    log.record(work)
    return {spec.target.removeprefix("aten.") for spec in log.plans}


def scan(x):
    return x.cummax(1).values


def as_a_new_process():
    dispatcher._memories.clear()
    forget_bindings()


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


def test_dispatch_covers_its_call_and_its_backward_and_nothing_else():
    layer, x = nn.Conv2d(16, 16, 3), torch.randn(2, 16, 24, 24, requires_grad=True)
    seen = []

    def function(x, log):
        log.append(in_a_thread(lambda: met(lambda: scan(X))))
        return layer(x)

    fast = autolayout.dispatch(function)
    for _ in range(2):
        out = []
        assert met(lambda out=out: out.append(fast(x, seen))) == {"convolution"}
        loss = out[0].sum() + torch.mm(x.view(2, -1).T[:600], x.view(2, -1)[:, :900]).sum()
        assert met(loss.backward) - {"convolution"} == {"convolution_backward"}
    assert seen == [set(), set()] and not met(lambda: scan(X))


def test_a_patch_covers_all_threads_until_its_last_block_ends():
    with autolayout.patch(operators=True):
        with autolayout.patch(operators=True), autolayout.patch():
            pass
        assert in_a_thread(lambda: met(lambda: scan(X))) == {"cummax"}
    assert not met(lambda: scan(X))


def test_other_threads_run_during_an_intercepted_operator():
    x, ticks, stop = torch.randn(1500, 1500, dtype=torch.float64), [], threading.Event()

    def tick():
        while not stop.wait(0.0005):
            ticks.append(time.perf_counter())

    with autolayout.patch(operators=True), autolayout.configure(mode="frozen"):
        x @ x
        (thread := threading.Thread(target=tick)).start()
        start, _, end = time.perf_counter(), x @ x, time.perf_counter()
    stop.set()
    thread.join()
    third = (end - start) / 3
    assert any(start + third < moment < end - third for moment in ticks)


class Cache:
    """A spec cannot see into it."""

    def __init__(self):
        self.calls = 0


def test_a_function_that_is_left_alone_gets_operators_and_runs_once(prefer):
    prefer("across")

    def opaque(x, cache):
        cache.calls += 1
        return scan(x)

    def writing(x):
        return x.copy_(scan(x) - 1)

    cache, x = Cache(), X.clone()
    for function, args in ((opaque, (X, cache)), (writing, (x,))):
        report = autolayout.explain(autolayout.dispatch(function), *args)
        assert report.winner == "operators" and report.cause is Cause.LEFT_ALONE
        assert "aten.cummax 64x64x64: across" in str(report)
    assert cache.calls == 1 and torch.equal(x, scan(X) - 1)
    assert autolayout.explain(autolayout.dispatch(opaque), X[:2, :2], cache).winner == "native"


def test_training_keeps_its_losses_buffers_and_random_numbers(prefer):
    prefer("winograd")
    layers = [nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Dropout()]
    model, x = nn.Sequential(*layers, nn.Conv2d(16, 16, 3)), torch.randn(2, 16, 26, 26)
    twin, histories = copy.deepcopy(model), []
    for each in (model, autolayout.dispatch(twin, strategies=["operators"])):
        torch.manual_seed(0)
        optimiser, losses = torch.optim.SGD(each.parameters(), 0.1), []
        for _ in range(3):
            optimiser.zero_grad()
            losses.append(each(x).square().mean())
            losses[-1].backward()
            optimiser.step()
        histories.append((losses, each.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*histories, rtol=1e-4, atol=1e-5)
    assert "winograd" in str(autolayout.explain(each, x))


def test_inner_operators_have_a_count_of_their_own():
    before = autolayout.stats()
    autolayout.dispatch(scan, strategies=["operators"])(X)
    after = autolayout.stats()
    assert (after.tuned - before.tuned, after.operators - before.operators) == (1, 1)
    assert (after.loaded, after.untuned) == (before.loaded, before.untuned)


def test_strict_raises_only_for_those_who_asked_for_operators():
    def function(x, cache):
        return scan(x)

    fast, other = autolayout.dispatch(function), X[:, :30].double()
    fast(X, Cache())
    before = autolayout.stats().untuned
    with autolayout.configure(mode="strict"):
        assert torch.equal(fast(other, Cache()), scan(other))
        assert [miss.function for miss in autolayout.stats().misses] == ["aten.cummax"]
        assert autolayout.stats().untuned == before
        with autolayout.patch(operators=True):
            scan(X)
            with pytest.raises(autolayout.PlanMissError, match=r"aten\.cummax.*self\.dtype"):
                scan(other)


def test_the_patch_reaches_functional_einsum():
    real, x = torch.functional.einsum, torch.randn(3, 4)
    with autolayout.patch(), autolayout.configure(mode="strict"):
        assert torch.functional.einsum is not real
        with pytest.raises(autolayout.PlanMissError, match="ij,ij->j"):
            torch.functional.einsum("ij,ij->j", [x, x])
    assert torch.functional.einsum is real


def test_a_bundle_serves_a_bucket_with_the_same_bits_and_no_compiler(prefer, tmp_path, monkeypatch):
    prefer("packed")
    layer = nn.Linear(300, 330).requires_grad_(False)
    with autolayout.patch(operators=True):
        first = layer(x := torch.randn(30, 300))
        autolayout.export_plans(tmp_path / "plans.json")
        as_a_new_process()
        monkeypatch.setattr(compiler, "build", None)
        settings = {"cache_dir": tmp_path / "other", "plans": tmp_path / "plans.json"}
        with autolayout.configure(mode="strict", **settings):
            assert torch.equal(layer(x), first) and torch.equal(layer(x[:23]), first[:23])
    torch.testing.assert_close(first, layer(x))


def test_without_a_compiler_the_libraries_pack_and_the_plan_is_provisional(prefer, monkeypatch):
    prefer("onednn")
    monkeypatch.setattr("autolayout.targets.cpu.kernels.toolchain.functions", {})
    monkeypatch.setenv("CXX", "no-such-compiler")
    layer, x, log = nn.Linear(310, 330).requires_grad_(False), torch.randn(30, 310), OperatorLog()
    with autolayout.patch(operators=True), autolayout.configure(kernels="/nonexistent/kernels"):
        result = log.record(lambda: layer(x))
    (found,) = log.plans.values()
    assert found.decision.choice.strategy == "onednn"
    assert [condition.kind for condition in found.decision.conditions] == ["compiler"]
    torch.testing.assert_close(result, layer(x))


def test_a_wrong_candidate_is_rejected(prefer, monkeypatch):
    prefer("moved_axis")
    monkeypatch.setattr(torch.Tensor, "movedim", lambda x, *_: x)
    log = OperatorLog()
    with autolayout.patch(operators=True):
        result = log.record(lambda: X.cumprod(1))
    assert torch.equal(result, X.cumprod(1))
    assert "rejected" in {x.status for found in log.plans.values() for x in found.decision.trials}


def test_tuning_writes_only_to_scratch_copies(prefer):
    prefer("by_elements")
    index, source = torch.randint(40, (40,)), X.flip(0)
    norm, twin = nn.BatchNorm1d(40), nn.BatchNorm1d(40)
    volume = torch.randn(40, 40, 60).permute(1, 2, 0)[:, :40]
    with autolayout.patch(operators=True):
        x = X.clone()
        assert met(lambda: x.index_add_(1, index, source)) == {"index_add_"}
        assert met(lambda: norm(volume.repeat(2, 1, 1).mT)) >= {"native_batch_norm"}
    twin(volume.repeat(2, 1, 1).mT)
    torch.testing.assert_close(x, X.index_add(1, index, source))
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())


WEIGHT = nn.Parameter(torch.randn(16, 16, 3, 3), requires_grad=False)
BAD_CALLS = {
    "sizes": lambda: torch.randn(30, 20) @ torch.randn(21, 30),
    "bias": lambda: torch.addmm(torch.randn(7), torch.randn(30, 20), torch.randn(20, 30)),
    "dtypes": lambda: torch.randn(30, 20) @ torch.randn(20, 30).double(),
    "channels": lambda: F.conv2d(torch.randn(1, 15, 9, 9), WEIGHT),
    "a short bias": lambda: F.conv2d(torch.randn(1, 16, 9, 9), WEIGHT, torch.randn(15)),
    "a small image": lambda: F.conv2d(torch.randn(1, 16, 2, 9), WEIGHT),
    "dim": lambda: X.cummax(3),
    "a token": lambda: F.embedding(torch.tensor([1, 40]), X[0].T),
    "a negative token": lambda: F.embedding(torch.tensor([1, -1]), X[0].T),
    "an index": lambda: X[:, torch.tensor([1, 40])],
    "overlap": lambda: (y := X.clone()).index_add_(1, torch.arange(40), y),
    "a write": lambda: X.clone().index_copy_(1, torch.tensor([1, 40]), X[:, :2]),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_raises_torchs_own_error(name):
    with pytest.raises((RuntimeError, IndexError)) as plain:
        BAD_CALLS[name]()
    with forced(), pytest.raises(plain.type) as ours:
        BAD_CALLS[name]()
    assert (ours.type, str(ours.value)) == (plain.type, str(plain.value))


def test_a_bad_call_in_a_tuned_bucket_raises_and_leaves_the_plan(prefer):
    prefer("packed")
    table = nn.Parameter(torch.randn(96, 3000).T, requires_grad=False)
    with autolayout.patch(operators=True):
        torch.randn(200, 200) @ torch.randn(200, 200)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            torch.randn(200, 199) @ torch.randn(200, 200)
        rows = torch.randint(3000, (1000,))
        for _ in range(2):
            with pytest.raises(IndexError, match="out of range"):
                F.embedding(rows + 100, table)
            assert torch.equal(F.embedding(rows, table), table.contiguous()[rows])


def test_transforms_subclasses_and_other_layouts_are_left_to_torch():
    class Marked(torch.Tensor):
        pass

    a = torch.randn(200, 200)
    calls = [
        lambda: a.to_sparse() @ a,
        lambda: (a.as_subclass(Marked) @ a).as_subclass(torch.Tensor),
        lambda: torch.func.grad(lambda x: (x @ a).sum())(a),
        lambda: torch.vmap(lambda x: x @ a)(a),
        lambda: torch.compile(lambda x: x @ a, backend="aot_eager", dynamic=True)(a),
        lambda: torch.complex(a, a).conj() @ torch.complex(a, -a),
        lambda: torch.autocast("cpu")(torch.mm)(a, a).float(),
    ]
    if has_torchscript:
        calls.append(lambda: torch.jit.trace(lambda x: x @ a, a, check_trace=False)(a))
    wanted = [call() for call in calls]
    with autolayout.patch(operators=True), autolayout.configure(effort="quick"):
        assert (a.to("meta") @ a.to("meta")).is_meta
        for call, want in zip(calls, wanted, strict=True):
            torch.testing.assert_close(call(), want, rtol=1e-2, atol=1e-3)


def test_a_report_is_a_table_in_notebooks_with_names_escaped():
    def function(x):
        return x + 1

    function.__qualname__ = function.__name__ = "<b>&"
    page = autolayout.explain(autolayout.dispatch(function), X[0])._repr_html_()
    assert "<table" in page and "<td>native</td>" in page
    assert "&lt;b&gt;&amp;" in page and "<b>" not in page


def test_running_statistics_are_updated_once_if_a_candidate_fails_late(monkeypatch):
    def restore(result):
        raise DeclinedError("it has other strides than before")

    def run():
        norm = nn.BatchNorm2d(40)
        norm(X[None].contiguous(memory_format=torch.channels_last))
        return norm.running_mean, norm.running_var

    monkeypatch.setattr(relayout, "restorer", lambda *_: restore)
    with forced() as forcing:
        found = run()
    assert "native_batch_norm: relayout(0,1,2,3)" in forcing.declined
    torch.testing.assert_close(found, run())


@pytest.mark.parametrize("strategy", ["operators", "graph"])
def test_an_operator_of_higher_order_runs_under_the_cover(strategy):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x - 1, (x,))

    fast, x = autolayout.dispatch(function, strategies=[strategy]), torch.rand(8, 8)
    for each in (x, x, -x):
        torch.testing.assert_close(fast(each), function(each))
