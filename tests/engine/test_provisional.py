"""What held only for a moment is stored with its condition, and decided again once it is gone."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from torch.testing import assert_close

import autolayout
from autolayout import AutolayoutWarning, dispatch, explain, settings
from autolayout.engine import provisional
from autolayout.engine.dispatcher import replace_plan
from autolayout.engine.plan import NATIVE, Cause, Choice, Condition, Decision, Passing, Plan
from autolayout.functions.strategies import inductor
from autolayout.hardware import devices, load
from autolayout.targets.cpu.kernels import toolchain
from tests.engine.store.samples import FakeCall, plan, restart, spec, store
from tests.marks import needs_compiler

OUTER = "ij,ik,il->jkl"
UNCOMPILED = ["native", "lowered", "chunked"]


def conditions(report):
    return report.details.get("provisional", [])


@pytest.fixture
def free(monkeypatch):
    """Sets the bytes that the host has free."""
    return lambda nbytes: monkeypatch.setattr(devices.Backend, "free_bytes", lambda self: nbytes)


@pytest.mark.parametrize("new_process", [False, True])
def test_chunks_from_a_moment_of_low_memory_do_not_last(free, tmp_path, new_process):
    operands = torch.randn(3, 2000, 40).unbind()
    free(1 << 20)
    tight = explain(OUTER, *operands, strategies=UNCOMPILED)
    assert tight.details["chunks"] > 8 and "memory" in conditions(tight)[0]
    assert explain(OUTER, *operands, strategies=UNCOMPILED).source == "cache"
    autolayout.export_plans(tmp_path / "plans.json")

    free(1 << 33)
    with autolayout.configure(mode="strict", cache_dir=tmp_path, plans=tmp_path / "plans.json"):
        served = explain(OUTER, *operands, strategies=UNCOMPILED)
    assert (served.details["chunks"], conditions(served)) == (
        tight.details["chunks"],
        conditions(tight),
    )
    if new_process:
        restart()
    roomy = explain(OUTER, *operands, strategies=UNCOMPILED)
    assert (roomy.source, conditions(roomy)) == ("tuned", [])
    assert all(row["seconds"] for row in roomy.rows() if row["candidate"] == "native")
    restart()
    assert explain(OUTER, *operands, strategies=UNCOMPILED).source == "cache"


def test_a_bound_call_notices_that_the_memory_is_back(free):
    operands = torch.randn(3, 2000, 40).unbind()
    free(1 << 20)
    for _ in range(3):
        autolayout.einsum(OUTER, *operands, strategies=UNCOMPILED)
    free(1 << 33)
    for _ in range(3):
        autolayout.einsum(OUTER, *operands, strategies=UNCOMPILED)
    assert [entry.is_lasting for entry in store().entries()] == [True]


def test_a_limit_in_bytes_is_part_of_the_spec_and_no_condition():
    report = explain(OUTER, *torch.randn(3, 2000, 40), strategies=UNCOMPILED, memory_limit="1MiB")
    assert report.winner == "chunked" and not conditions(report)


def softened(x):
    return (x * 2).softmax(1).sum(1)


def test_a_configured_limit_does_not_outlive_its_block():
    fast, x = dispatch(softened, strategies=["contiguous"]), torch.randn(256, 256).T
    with autolayout.configure(memory_limit=int(2.5 * x.nbytes)):
        limited = explain(fast, x)
        assert limited.winner == "native" and "memory" in conditions(limited)[0]
        assert explain(fast, x).source == "cache"
    restart()
    assert explain(fast, x).winner == "contiguous"


@needs_compiler
@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_einsum_is_tuned_again_once_there_is_a_compiler(command, monkeypatch):
    monkeypatch.setattr(toolchain, "functions", {})
    operands = torch.randn(2, 20000, 4, 4).unbind()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", command)
        assert "compiler" in conditions(explain("bij,bjk->bik", *operands))[0]
        restart()
        assert explain("bij,bjk->bik", *operands).source == "cache"
    with autolayout.configure(effort="quick"):
        assert explain("bij,bjk->bik", *operands).source == "cache"
    report = explain("bij,bjk->bik", *operands)
    assert (report.source, conditions(report)) == ("tuned", [])
    assert any(row["seconds"] for row in report.rows() if row["strategy"] == "compiled")


@needs_compiler
def test_dispatch_is_tuned_again_once_there_is_a_compiler(monkeypatch):
    monkeypatch.setattr(inductor, "backend", lambda graph, inputs: graph)
    fast, x = dispatch(softened, strategies=["compiled"]), torch.randn(8, 8)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert "compiler" in conditions(explain(fast, x))[0]
        assert explain(fast, x).source == "cache"
    assert explain(fast, x).winner == "compiled"


class SetsUp(torch.nn.Module):
    def __init__(self, times):
        super().__init__()
        self.times, self.calls = times, 0

    def forward(self, x):
        if self.calls < self.times:
            self.calls += 1
        return x.cumsum(0)


@pytest.mark.parametrize("new_process", [False, True])
def test_a_module_that_sets_itself_up_is_tuned_once_it_is_steady(new_process):
    model, x, before = SetsUp(1), torch.randn(6, 5).T, autolayout.stats()
    fast = dispatch(model, strategies=["contiguous"])
    first = explain(fast, x)
    assert "SetsUp: calls" in first.reason and "pure part" in first.reason and conditions(first)
    assert autolayout.stats().left_alone == before.left_alone + 1
    with autolayout.configure(mode="strict"):
        assert explain(fast, x).reason == first.reason
    if new_process:
        restart()
    assert_close(fast(x), x.cumsum(0))
    report = explain(fast, x)
    assert (report.winner, report.source, model.calls) == ("contiguous", "cache", 1)
    assert autolayout.stats().left_alone == before.left_alone
    assert autolayout.stats().tuned == before.tuned + 1 + new_process


def test_a_module_that_changes_in_every_call_is_left_alone_for_good():
    model, x = SetsUp(1000), torch.randn(6, 5).T
    fast = dispatch(model, strategies=["contiguous"])
    for _ in range(10):
        fast(x)
    assert model.calls == 10
    assert [entry.is_lasting for entry in store().entries()] == [True]


def under(kind):
    return plan().decision.under(Condition(Passing(kind), "for a moment"))


class Guided(FakeCall):
    def tune(self, effort, hints, nearby):
        self.tunings.append(len(list(nearby)))
        return self.winner


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_busy_plan_guides_only_on_a_busy_machine_and_nothing_lasts_from_it(is_busy, monkeypatch):
    monkeypatch.setattr(load, "is_busy", lambda: is_busy)
    FakeCall(spec(64), under("busy")).resolve()
    call = Guided(spec(128))
    assert conditions(call.resolve().report()) == ["for a moment"] * is_busy
    assert call.tunings == [int(is_busy)]


@pytest.mark.parametrize(("kind", "is_passed_on"), [("busy", 1), ("compiler", 1), ("state", 0)])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_decision_that_rests_on_an_inner_provisional_plan_is_one(kind, is_passed_on, is_stored):
    inner = FakeCall(spec(1, "inner"), under(kind))

    class Outer(FakeCall):
        def tune(self, *_):
            inner.resolve()
            return self.winner

    if is_stored:
        inner.resolve()
    assert conditions(Outer().resolve().report()) == ["for a moment"] * is_passed_on


def test_a_plan_from_a_busy_machine_waits_for_a_quiet_one(monkeypatch):
    monkeypatch.setattr(load, "is_busy", lambda: False)
    assert [FakeCall(winner=under("busy")).resolve().source for _ in "ab"] == ["tuned", "cache"]
    restart()
    assert FakeCall().resolve().source == "cache"  # Nor does a process that ran beside it tune.
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time())
    monkeypatch.setattr(load, "is_busy", lambda: True)
    assert FakeCall().resolve().source == "cache"
    monkeypatch.setattr(load, "is_busy", lambda: False)
    assert FakeCall().resolve().source == "tuned"
    assert store().get(spec()) == plan()


def test_a_condition_that_comes_and_goes_is_tuned_for_a_few_times_only():
    call = FakeCall(winner=under("memory"), gone=("memory",))
    uses = [call.resolve().uses for _ in range(6)]
    assert (len(call.tunings), uses) == (provisional._MAX_DECISIONS, [1, 2, 4, 8, 16, 32])


def test_a_compiler_that_works_and_fails_again_is_a_lasting_fact():
    store().put(Plan(spec(), "normal", under("compiler")))
    assert FakeCall(winner=under("compiler"), gone=("compiler",)).resolve().source == "tuned"
    assert store().get(spec()) == plan()


def test_a_provisional_plan_is_no_hint():
    elsewhere = replace(spec(), machine=replace(spec().machine, threads=99))
    store().put(Plan(elsewhere, "full", under("memory")))
    (call := FakeCall()).resolve()
    assert call.tunings == [("normal", None)]


@pytest.mark.parametrize("sound_first", [True, False])
def test_a_sound_plan_beats_one_that_a_guard_dropped(tmp_path, sound_first):
    FakeCall().resolve()
    autolayout.export_plans(tmp_path / "sound.json")
    replace_plan(spec(), settings.current(), Decision(NATIVE, "dropped"))
    assert (store().get(spec()).effort, store().get(spec()).decision.choice) == ("normal", NATIVE)
    autolayout.export_plans(tmp_path / "dropped.json")
    autolayout.configure(cache_dir=tmp_path / "merged")
    for name in ["sound", "dropped"][:: 1 if sound_first else -1]:
        autolayout.import_plans(tmp_path / f"{name}.json")
    assert store().get(spec()) == plan()


def test_a_provisional_plan_serves_beside_a_lasting_one_of_a_lower_effort(tmp_path):
    with autolayout.configure(cache_dir=tmp_path / "other", effort="quick"):
        FakeCall().resolve()
        autolayout.export_plans(tmp_path / "plans.json")
    autolayout.configure(plans=tmp_path / "plans.json")
    assert FakeCall(winner=under("compiler")).resolve().source == "tuned"
    restart()
    assert FakeCall().resolve().source == "cache"


def test_a_provisional_plan_is_of_the_first_format(tmp_path):
    FakeCall(winner=under("memory")).resolve()
    autolayout.export_plans(tmp_path / "plans.json")
    (record,) = json.loads((tmp_path / "plans.json").read_text())["plans"]
    assert record["version"] == 1
    assert record["trials"][-1] == {
        "name": "memory",
        "strategy": "",
        "status": "provisional",
        "reason": "for a moment",
    }


def einsum_report():
    return explain("ij,jk->ik", torch.ones(8, 8), torch.ones(8, 8), strategies="lowered")


def dispatch_report():
    return explain(dispatch(softened, strategies=["contiguous"]), torch.ones(6, 5).T)


STEP = {"path": [[0, 1]]}


@pytest.mark.filterwarnings("ignore::autolayout.AutolayoutWarning")
@pytest.mark.parametrize("change", [{}, {"mode": "retune"}, {"effort": "full"}])
@pytest.mark.parametrize(
    ("report", "choice"),
    [
        (einsum_report, Choice("fused")),
        (einsum_report, Choice("lowered", {**STEP, "steps": [{"lowering": "winograd"}]})),
        (einsum_report, Choice("lowered", {**STEP, "steps": [{"lowering": "gemm", "new": 1}]})),
        (dispatch_report, Choice("quantised")),
        (dispatch_report, Choice("contiguous", {"arena": 1})),
    ],
)
def test_a_plan_of_a_later_release_is_never_overwritten(report, choice, change):
    first = report()
    store().put(later := Plan(first.spec, "normal", Decision(choice, "from a later release")))
    restart()
    autolayout.configure(**change)
    assert [(r.source, r.winner) for r in (report(), report())] == [
        ("tuned", first.winner),
        ("cache", first.winner),
    ]
    replace_plan(first.spec, settings.current(), Decision(NATIVE, "dropped"))
    assert store().get(first.spec) == later


def test_a_warning_points_at_the_callers_line():
    store().put(Plan(dispatch_report().spec, "normal", Decision(Choice("quantised"), "")))
    restart()
    with pytest.warns(AutolayoutWarning, match="kept for the release that wrote it") as caught:
        dispatch_report()
    assert [warning.filename for warning in caught] == [__file__]


@needs_compiler
def test_a_plan_from_a_compiled_hint_keeps_its_fall_back(monkeypatch):
    operands = torch.randn(40, 40), torch.randn(40, 40, 40, 40)
    strategies = ["lowered", "compiled"]
    own = explain("jk,ijkl->il", *operands, strategies=strategies).spec
    steps = {"path": [[0, 1]], "steps": [{"lowering": "loops", "vector": "d", "width": 4}]}
    fallback = Choice("lowered", {"path": [[0, 1]], "steps": [{"lowering": "multiply"}]})
    elsewhere = replace(own, machine=replace(own.machine, threads=99))
    autolayout.configure(cache_dir=settings.current().cache_dir + "-other")
    store().put(Plan(elsewhere, "normal", Decision(Choice("compiled", steps), "", (), fallback)))
    explain("jk,ijkl->il", *operands, strategies=strategies)
    decision = store().get(own).decision
    assert fallback in (decision.choice, decision.fallback)
    assert [trial.strategy for trial in decision.trials] == ["native", "compiled", "lowered"]


def test_a_new_spec_does_not_wait_for_another_threads_tuning(monkeypatch):
    monkeypatch.setattr("autolayout.engine.dispatcher._LOCK_WAIT_SECONDS", 3600)
    started, done = threading.Event(), threading.Event()
    slow = FakeCall()
    slow.tune = lambda *_: (started.set(), done.wait(60), slow.winner)[-1]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(slow.resolve)
        started.wait(60)
        cause = FakeCall(spec(1)).resolve().decision.cause
        done.set()
    assert cause is Cause.BUSY
    assert FakeCall(spec(1)).resolve().source == "tuned"
