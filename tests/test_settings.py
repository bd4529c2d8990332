"""`configure`, the variables, and what the modes and efforts do to a real call."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import autolayout
from autolayout import PlanMissError, configure, explain
from autolayout.settings import current


def mode_in_another_thread():
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: current().mode).result()


def test_a_block_holds_for_its_thread_and_nests():
    with configure(mode="off"):
        with pytest.raises(KeyError), configure(effort="full"):
            assert (current().mode, current().effort) == ("off", "full")
            raise KeyError
        assert (current().effort, mode_in_another_thread()) == ("normal", "tune")
    assert current().mode == "tune"


def test_a_bare_call_holds_for_the_process():
    configure(mode="frozen")
    assert mode_in_another_thread() == "frozen"


def test_a_kept_configuration_becomes_local_when_it_is_entered():
    configuration = configure(mode="off")
    with configuration:
        assert (current().mode, mode_in_another_thread()) == ("off", "tune")
    assert current().mode == "tune"


def test_variables_are_read_and_configure_overrides_them(monkeypatch):
    for name, value in {"MODE": "Frozen", "MEMORY_LIMIT": "1KiB", "PLANS": "a, b"}.items():
        monkeypatch.setenv(f"AUTOLAYOUT_{name}", value)
    configure()
    assert (current().mode, current().plans) == ("frozen", ("a", "b"))
    assert current().memory_limit.nbytes == 1024
    with configure(mode="off"):
        assert current().mode == "off"


def test_bad_values_list_the_valid_ones(monkeypatch):
    with pytest.raises(ValueError, match="'tune', 'retune', 'frozen', 'strict', 'off'"):
        configure(mode="fast")
    with pytest.raises(TypeError, match="cache_dir must be a path"):
        configure(cache_dir=3)
    monkeypatch.setenv("AUTOLAYOUT_EFFORT", "most")
    with pytest.raises(ValueError, match=r"AUTOLAYOUT_EFFORT.*'quick', 'normal', 'full'"):
        configure()


@pytest.fixture
def source():
    """Makes a call under some settings, and says where its plan came from."""
    fast = autolayout.dispatch(torch.exp, strategies=["contiguous"])

    def call(size=8, **settings):
        with configure(**settings):
            return explain(fast, torch.ones(size, 8).T).source

    return call


def test_modes(source):
    modes = ["frozen", "off", "tune", "tune", "retune", "retune", "frozen", "strict", "off"]
    expected = "untuned untuned tuned cache tuned cache cache cache untuned"
    assert [source(mode=mode) for mode in modes] == expected.split()
    with pytest.raises(PlanMissError, match="sizes is 8x32 here and 8x8 there"):
        source(20, mode="strict")


def test_only_a_higher_effort_tunes_again(source):
    efforts = ["quick", "normal", "quick", "normal"]
    assert [source(effort=effort) for effort in efforts] == ["tuned", "tuned", "cache", "cache"]


def test_stats_count_specs_and_explain_misses(source):
    before = autolayout.stats()
    source(), source(), source(4000, mode="frozen")
    after = autolayout.stats()
    assert (after.tuned - before.tuned, after.untuned - before.untuned) == (1, 1)
    assert after.tuning_seconds > before.tuning_seconds
    assert list(after.misses[-1].differences.values()) == [("8x4096", "8x8")]
