"""The mode `lazy`, on a clock that only the calls move."""

import json

import pytest
import torch

import autolayout
from autolayout.engine.store import usage
from autolayout.engine.store.access import open_store
from autolayout.functions.runtime import required_copies
from autolayout.settings import current
from autolayout.support.tables import forget_bindings
from tests.contraction.like_torch import assert_like_torch, run_script
from tests.engine.store.samples import FakeCall, spec


@pytest.fixture(autouse=True)
def lazy_mode(cache_dir):
    autolayout.configure(mode="lazy")


def spend(call, seconds, times=1):
    """Make calls of so many seconds each. Returns the source of the last one's plan."""
    for _ in range(times):
        found = call.resolve()
        if found.count is not None:
            found.count(seconds)
    return found.source


def next_run():
    kept = usage.usage_in(open_store(current()).local.database.folder)
    kept.save()
    return kept


def test_a_spec_is_tuned_once_its_calls_have_paid_for_that():
    call = FakeCall()
    assert spend(call, 1.0, times=33) == "untuned" and not call.tunings
    assert spend(call, 1.0, times=3) == "cache" and len(call.tunings) == 1


def test_time_counts_across_runs():
    call = FakeCall()
    for _ in range(2):
        assert spend(call, 4.0) == "untuned"
        next_run()
    assert spend(call, 4.0) == "tuned"


def test_the_dearest_spec_comes_first():
    cheap, dear = FakeCall(spec(1)), FakeCall(spec(2))
    spend(cheap, 1.1), spend(dear, 6.0)
    next_run()
    assert (spend(cheap, 0.0), spend(dear, 0.0)) == ("untuned", "tuned")


def test_dear_compiling_waits_and_the_rest_goes_first():
    call = FakeCall(costs={"quick": 1.0, "normal": 100.0})
    spend(call, 40.0, times=5)
    assert call.tunings == [("quick", None)] and call.resolve().source == "cache"
    spend(call, 2000.0, times=3)
    assert [effort for effort, _ in call.tunings] == ["quick", "normal"]
    assert call.resolve().count is None


@pytest.mark.parametrize("text", ["{", "[]", '{"credit": NaN, "specs": {}}', '{"specs": {"a": 1}}'])
def test_a_damaged_account_starts_empty(text, cache_dir):
    (folder := cache_dir / "autolayout-store").mkdir(parents=True)
    (folder / usage.NAME).write_text(text)
    call = FakeCall()
    spend(call, 8.0)
    assert next_run().account(call.spec.key).seconds == 8.0


def test_both_front_ends_count_their_calls_and_are_tuned(monkeypatch):
    x, fast = torch.randn(64, 64), autolayout.dispatch(lambda x: x.sum(0), strategies="contiguous")
    calls = [lambda: assert_like_torch("ij,jk->ik", [x, x]), lambda: fast(x.T)]
    before = autolayout.stats().tuned
    for call in calls * 3:
        call()
    assert autolayout.stats().tuned == before and "lazy" in autolayout.stats().misses[0].reason
    count = usage.Usage.count
    monkeypatch.setattr(usage.Usage, "count", lambda self, key, _: count(self, key, 0.5))
    for call in calls * 900:
        call()
    assert autolayout.stats().tuned == before + 2


def test_a_process_saves_its_counts_as_it_ends(cache_dir):
    run_script("autolayout.einsum('i,i', *torch.ones(2, 9))", AUTOLAYOUT_MODE="lazy")
    (row,) = json.loads((cache_dir / "autolayout-store" / usage.NAME).read_text())["specs"].values()
    assert row[0] > 0 and row[1] == 1


def test_a_function_that_needs_copies_fails_on_its_strides_only_once(monkeypatch):
    x, failures, rest_of = torch.randn(4, 6).T, [], required_copies.rest_of

    def flatten(x):
        return x.view(-1)

    monkeypatch.setattr(required_copies, "rest_of", lambda *a: failures.append(a) or rest_of(*a))
    fast = autolayout.dispatch(flatten)
    for _ in range(5):
        assert torch.equal(fast(x), x.flatten())
        forget_bindings()
    assert len(failures) == 1
