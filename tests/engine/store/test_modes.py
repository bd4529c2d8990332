"""The dispatcher over the real store, with a front end that times nothing."""

import threading
from dataclasses import replace

import pytest

import autolayout
from autolayout import PlanMissError
from autolayout.engine import dispatcher, statistics
from autolayout.engine.plan import NATIVE, Choice, Decision, Plan
from tests.engine.store.samples import (
    LOWERED,
    FakeCall,
    database_path,
    one_warning,
    plan,
    restart,
    spec,
    store,
)


@pytest.fixture(autouse=True)
def empty_ledger(monkeypatch):
    for name, value in vars(statistics.Ledger()).items():
        monkeypatch.setattr(statistics.ledger, name, value)


def test_a_spec_is_tuned_once():
    call = FakeCall()
    sources = [call.resolve().source, call.resolve().source]
    restart()
    assert [*sources, call.resolve().source] == ["tuned", "cache", "cache"]
    assert call.tunings == [("normal", None)]


def test_only_a_higher_effort_tunes_again():
    call = FakeCall()
    for effort in ("normal", "quick", "full", "normal"):
        restart()
        with autolayout.configure(effort=effort):
            call.resolve()
    assert [effort for effort, _ in call.tunings] == ["normal", "full"]


def test_retune_tunes_once_more_also_in_the_process_that_tuned():
    FakeCall(max_tunings=1).resolve()
    call = FakeCall(winner=Decision(NATIVE, "now the best"), max_tunings=1)
    with autolayout.configure(mode="retune"):
        assert [call.resolve().source, call.resolve().source] == ["tuned", "cache"]
    restart()
    assert call.resolve().bound == NATIVE


@pytest.mark.parametrize("mode", ["frozen", "off"])
def test_a_miss_that_may_not_tune_writes_nothing(mode, cache_dir):
    call = FakeCall()
    with autolayout.configure(mode=mode):
        assert call.resolve().source == "untuned"
    assert not call.tunings
    assert not cache_dir.exists()


@pytest.mark.parametrize("mode", ["frozen", "strict"])
@pytest.mark.parametrize("change", [{"threads": 1}, {"cpu": "Other"}])
def test_a_close_machine_stands_in_and_counts_once(mode, change):
    store().put(plan(spec(**change)))
    before = database_path().read_bytes()
    with autolayout.configure(mode=mode):
        assert FakeCall().resolve().bound == FakeCall().resolve().bound == LOWERED
    assert autolayout.stats().loaded == 1
    assert database_path().read_bytes() == before


def test_a_borrowed_plan_is_only_a_hint_once_tuning_is_allowed():
    store().put(plan(spec(threads=1)))
    call = FakeCall(winner=Decision(NATIVE, "the hint lost"))
    with autolayout.configure(mode="frozen"):
        call.resolve()
    assert call.resolve().bound == NATIVE
    assert call.tunings == [("normal", LOWERED)]


@pytest.mark.parametrize("mode, effort", [("retune", "normal"), ("tune", "full")])
def test_no_hint_when_asked_for_a_real_search(mode, effort):
    store().put(plan(spec(cpu="Other")))
    call = FakeCall()
    with autolayout.configure(mode=mode, effort=effort):
        call.resolve()
    assert call.tunings == [(effort, None)]


def test_strict_names_the_field_of_the_nearest_spec():
    store().put(plan(spec(8)))
    store().put(plan(spec(16, accelerator="Some GPU")))
    expected = r"differs: x.sizes is 4x64 here and 8x64 there\.$"
    with autolayout.configure(mode="strict"), pytest.raises(PlanMissError, match=expected):
        FakeCall(spec(4)).resolve()


def test_misses_say_what_to_tune_next_until_it_is_tuned():
    store().put(plan(spec(8)))
    with autolayout.configure(mode="frozen"):
        FakeCall().resolve()
    (miss,) = autolayout.stats().misses
    assert (miss.function, miss.differences) == ("ij,jk->ik", {"x.sizes": ("0x64", "8x64")})
    FakeCall().resolve()
    assert autolayout.stats().misses == []


def test_a_compiled_plan_falls_back_without_being_replaced():
    compiled = Decision(Choice("compiled"), "fastest", fallback=LOWERED)
    store().put(Plan(spec(), "full", compiled))
    with one_warning("compiled cannot run here"):
        assert FakeCall(unfit=("compiled",)).resolve().bound == LOWERED
    with autolayout.configure(effort="quick"):
        assert FakeCall().resolve().bound == LOWERED
    assert store().get(spec()).decision == compiled


def test_a_plan_that_does_not_bind_is_tuned_again():
    store().put(plan(effort="full", choice=Choice("unheard-of")))
    with one_warning("cannot be used"):
        assert FakeCall(unfit=("unheard-of",)).resolve().source == "tuned"
    restart()
    assert FakeCall(unfit=("unheard-of",)).resolve().source == "cache"


def test_a_waiting_process_waits_once_and_takes_the_plan_when_it_appears(monkeypatch):
    monkeypatch.setattr(dispatcher, "_LOCK_WAIT_SECONDS", 0.05)
    real, waits = store().local.while_locked, []
    held, done = threading.Event(), threading.Event()

    def hold():
        real(spec(), 0, lambda: (held.set(), done.wait(30)))

    monkeypatch.setattr(
        store().local, "while_locked", lambda s, w, f: waits.append(w) or real(s, w, f)
    )
    holder, call = threading.Thread(target=hold), FakeCall()
    holder.start()
    held.wait(30)
    try:
        results = [call.resolve(), call.resolve()]
        store().put(plan())
        results.append(call.resolve())
    finally:
        done.set()
        holder.join()
    assert [(r.source, r.uses) for r in results] == [("untuned", 1)] * 2 + [("cache", None)]
    assert waits == [0.05, 0]


def test_two_closures_of_one_process_are_not_taken_for_an_edit():
    def call(source):
        return FakeCall(
            replace(spec(), kind="dispatch", target="m.f", fields=(("source", source),))
        )

    assert [call(source).resolve().source for source in "ab"] == ["tuned", "tuned"]
    restart()
    with one_warning("another version of its source"):
        assert call("c").resolve().source == "tuned"
