import itertools

import pytest
import torch
from torch.testing import assert_close

import autolayout
from autolayout import AutolayoutWarning, MemoryLimitError, dispatch, explain
from autolayout.functions.effects import footprint
from autolayout.functions.invocation import Invocation

LIMIT = 8 << 20


def similarity(x, y):
    return (x[:, :, None] - y[:, None, :]).abs().lt(1).sum(0)


def by_rows(x, y):
    return sum((a[:, None] - b).abs().lt(1).long() for a, b in zip(x, y, strict=True))


def inputs(size=200):
    return torch.randn(64, size), torch.randn(64, size)


def peak_of(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def test_the_prediction_counts_what_lives_at_once():
    need = footprint.working_bytes(similarity, Invocation(inputs(), {}))
    assert need == pytest.approx(2 * 64 * 200 * 200 * 4, rel=0.15)


def test_the_plain_call_is_never_made_at_full_size():
    x, y = inputs()
    fast = dispatch(similarity, strategies=["native", by_rows], memory_limit=LIMIT)
    assert peak_of(lambda: fast(x, y)) < LIMIT
    assert torch.equal(fast(x, y), by_rows(x, y))
    report = explain(fast, x, y)
    assert report.winner == "by_rows" and "at full size" in report.rows()[-1]["reason"]


def test_compiling_brings_the_call_under_the_limit(inductor):
    x, y = inputs()
    fast = dispatch(similarity, memory_limit=LIMIT)
    assert peak_of(lambda: fast(x, y)) < LIMIT
    assert torch.equal(fast(x, y), by_rows(x, y))
    assert explain(fast, x, y).winner == "compiled"


def test_a_size_that_a_weight_fixes_is_not_shrunk():
    weight, x = torch.randn(48, 48), torch.randn(2000, 48)

    def lean(x):
        return x @ weight.T

    fast = dispatch(lambda x: (x[:, None] * weight).sum(2), strategies=[lean], memory_limit=LIMIT)
    assert_close(fast(x), lean(x))


def test_a_function_that_reads_values_is_measured_on_small_inputs():
    def reading(x, y):
        return similarity(x, y) if x.abs().sum() > 0 else None

    fast = dispatch(reading, strategies=[by_rows], memory_limit=LIMIT)
    assert peak_of(lambda: fast(*inputs())) < LIMIT


@pytest.mark.parametrize("mode", ["tune", "frozen", "off"])
def test_if_nothing_fits_the_error_says_what_is_needed(mode, forced):
    with autolayout.configure(mode=mode), pytest.raises(MemoryLimitError, match=r"limit is 8 MiB"):
        forced(similarity, memory_limit=LIMIT)(*inputs())


def test_a_call_that_fits_is_tuned_as_usual(strategy, forced, image):
    log = []
    assert explain(forced(torch.exp, memory_limit=LIMIT), image()).winner == strategy
    forced(lambda x: log.append(1) or x * 2, memory_limit=LIMIT)(image())
    assert log == [1]


def test_a_function_with_effects_that_does_not_fit_changes_nothing():
    x, y = inputs()
    before = x.clone()
    with pytest.raises(MemoryLimitError, match="writes to an argument"):
        dispatch(lambda x, y: similarity(x.mul_(2), y), memory_limit=LIMIT)(x, y)
    assert torch.equal(x, before)


def test_memory_is_checked_again_for_a_larger_call_of_the_bucket():
    fast = dispatch(similarity, strategies=["native", by_rows], memory_limit="16MiB")
    spec = explain(fast, *inputs(130)).spec
    plain = autolayout.engine.plan.Decision(autolayout.engine.plan.NATIVE, "it won")
    autolayout.engine.dispatcher.replace_plan(spec, autolayout.settings.current(), plain)
    with pytest.warns(AutolayoutWarning, match="does not fit"):
        assert explain(fast, *inputs(250)).winner == "by_rows"


def test_the_configured_limit_holds_for_calls_that_give_none():
    with autolayout.configure(memory_limit=LIMIT), pytest.raises(MemoryLimitError):
        dispatch(similarity, strategies=["native"])(*inputs())
