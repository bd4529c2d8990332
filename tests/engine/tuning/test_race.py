"""The race, on a clock that only the candidates move."""

import gc
import time
from dataclasses import replace

import pytest
import torch

from autolayout.engine.plan import Choice
from autolayout.engine.tuning.budget import Budget
from autolayout.engine.tuning.race import Race
from autolayout.engine.tuning.timing import Candidate
from autolayout.hardware import devices, load
from autolayout.hardware.load import LoadMeter


class Track:
    def __init__(self):
        self.now, self.order = 0.0, []

    def race(self, budget=100.0, plain_may_win=True, **seconds):
        race = Race(
            devices.backend_for(torch.device("cpu")).seconds, Budget(budget), True, plain_may_win
        )
        for name, times in seconds.items():
            race.enter(self.candidate(name, times))
        return race

    def candidate(self, name, times):
        """`times` is the time of each run; the last one repeats."""
        times = list(times) if isinstance(times, list) else [times]

        def run():
            self.order.append(name)
            time = times.pop(0) if len(times) > 1 else times[0]
            if isinstance(time, Exception):
                raise time
            self.now += time

        return Candidate(name, name, None, run, name == "native", name == "compiled")


@pytest.fixture
def track(monkeypatch):
    track = Track()
    monkeypatch.setattr(devices, "clock", lambda: track.now)
    return track


def decided(race, *margin):
    return race.decide(*margin).decision(lambda candidate: Choice(candidate.name))


def decide(race, *margin):
    race.run()
    race.run_final()
    return decided(race, *margin)


@pytest.mark.parametrize(
    ("seconds", "winner"),
    [
        ({"native": 1.0, "copy": 0.97}, "native"),
        ({"native": 1.0, "copy": 0.9}, "copy"),
        ({"native": 1.0, "compiled": 0.9}, "native"),
        ({"native": 1.0, "copy": 0.5, "compiled": 0.46}, "copy"),
        ({"native": 1.0, "copy": 0.5, "compiled": 0.3}, "compiled"),
        ({"native": 1.0, "copy": [3.0, 0.5]}, "copy"),
        ({"native": [1.0, 1.0, 1.6, 1.0], "copy": 0.99}, "native"),
    ],
)
def test_a_challenger_must_win_by_its_margin(seconds, winner, track):
    assert decide(track.race(**seconds)).choice.strategy == winner


def test_a_smaller_margin_for_kernels_does_not_hold_against_the_plain_call(track):
    assert decide(track.race(native=1.0, compiled=0.9), 1.08).choice.strategy == "native"
    assert (
        decide(track.race(native=2.0, copy=1.0, compiled=0.9), 1.08).choice.strategy == "compiled"
    )


def test_a_compiled_winner_names_the_best_of_the_rest(track):
    assert decide(track.race(native=1.0, copy=0.5, compiled=0.1)).fallback == Choice("copy")


@pytest.mark.parametrize(("seconds", "winner"), [(0.4, "compiled"), (0.35, "packed")])
def test_a_kernel_with_a_copy_of_the_weights_must_win_by_its_margin(track, seconds, winner):
    race = track.race(native=1.0, compiled=0.5)
    race.enter(replace(track.candidate("packed", seconds), is_compiled=True, margin=1.3))
    assert decide(race).choice == Choice(winner)


def test_a_plain_call_that_may_not_win_is_still_the_fall_back(track):
    assert decide(track.race(native=1.0, copy=2.0, plain_may_win=False)).choice == Choice("copy")
    assert decide(track.race(native=1.0, plain_may_win=False)).choice == Choice("native")


def test_close_candidates_alternate_and_slow_ones_are_dropped(track):
    track.race(native=1.0, close=1.01, slow=3.0, hopeless=20.0).run()
    assert [track.order.count(name) for name in ("slow", "hopeless")] == [3, 1]
    assert track.order[-4:] == ["close", "native", "native", "close"]


def test_the_budget_ends_the_race(track):
    race = track.race(budget=7.0, native=1.0, close=1.01)
    race.run()
    assert 4 < track.now <= 7
    race.run_final()
    assert 10 < track.now < 11  # Two rounds of the final are never spared.


def test_a_pause_is_not_charged(track):
    budget = Budget(1.0)
    with budget.paused():
        track.now += 30
    assert budget.left() == 1.0


def test_failures_keep_their_reasons(track):
    race = track.race(native=1.0, early=ValueError("no"), late=[0.1, KeyError("x")], checked=0.1)
    race.enter(wrong := track.candidate("wrong", 0.1))
    assert not race.check(wrong, lambda: "its values differ")
    race.reject(next(c for c in race.standings() if c.name == "checked"), "found out later")
    race.exclude("unbuilt", "unbuilt", "it cannot win")
    assert {t.name: (t.status, t.reason) for t in decide(race).trials} == {
        "native": ("won", ""),
        "early": ("rejected", "ValueError: no"),
        "late": ("rejected", "KeyError: 'x'"),
        "wrong": ("rejected", "its values differ"),
        "checked": ("rejected", "found out later"),
        "unbuilt": ("skipped", "it cannot win"),
    }


def test_one_stalled_sample_does_not_cost_the_plain_call_the_race(track):
    race = track.race(native=[1e-3, 8e-3, 1e-3], copy=2e-3, other=2.2e-3)
    race.time_newcomers()
    race.run_final()
    assert decided(race).choice.strategy == "native"


def test_two_stalls_do_not_drop_a_cheap_challenger(track):
    assert decide(track.race(native=1e-3, copy=[9e-3, 5e-3, 5e-4])).choice.strategy == "copy"


@pytest.mark.parametrize("stalled", range(1, 5))
def test_a_far_faster_challenger_wins_in_spite_of_a_stall(track, stalled):
    race = track.race(native=0.1, copy=[*[0.03] * stalled, 0.2, 0.03])
    race.time_newcomers()
    race.run_final()
    assert decided(race).choice.strategy == "copy"


def test_the_final_forgets_times_from_when_the_machine_was_faster(track):
    race = track.race(native=[1.0, 1.0, 2.0], copy=1.5)
    race.time_newcomers()
    race.run_final()
    assert decided(race).choice.strategy == "copy"


@pytest.mark.parametrize("set_up", [0.02, 0.15, 0.9])
def test_set_up_on_first_use_is_neither_timed_nor_charged(track, set_up):
    budget = Budget(0.1)
    race = Race(devices.backend_for(torch.device("cpu")).seconds, budget)
    for name, times in {"native": 2e-3, "copy": [set_up, 2e-4]}.items():
        race.enter(track.candidate(name, times))
        race.time_newcomers()
    assert budget.left() > 0.09
    assert decide(race).reason == "10.00x the plain call's speed"


def test_nobody_wins_without_fresh_samples_beside_the_plain_call(track):
    race = track.race(budget=0.0, native=1.0, copy=0.01)
    race.time_newcomers()
    track.order.clear()
    race.run_final()
    assert track.order == ["native", "copy"]
    assert [t.reason for t in race.decide().trials] == ["final: 1 s", "final: 10 ms"]


def test_a_lucky_candidate_loses_the_final(track):
    decision = decide(track.race(budget=4.0, native=1.0, lucky=[0.5, 0.5, 1.2]))
    assert decision.choice.strategy == "native"
    assert decision.trials[1].reason == "final: 1.2 s, 1.2 s"


def test_a_lead_in_one_round_of_several_is_no_lead(track):
    race = track.race(budget=14.0, native=1.0, erratic=[1.1, 1.1, 0.3, 1.1])
    race.time_newcomers()
    race.run_final()
    assert decided(race).choice.strategy == "native"


def test_a_compiled_candidate_whose_first_runs_are_slow_still_wins(track):
    race = track.race(budget=3.0, native=0.465, compiled=[0.9, 0.7, 0.318])
    assert decide(race).choice.strategy == "compiled"


def waiting(track, monkeypatch, shares):
    """Have each sample of a candidate wait for a core: the next of its shares, or the last."""

    def waiting_share(self, run):
        run()
        left = shares.get(track.order[-1], [0.0])
        return left.pop(0) if len(left) > 1 else left[0]

    monkeypatch.setattr(LoadMeter, "waiting_share", waiting_share)


@pytest.mark.parametrize(("copy", "winner"), [(2.0, "native"), (0.5, "copy")])
def test_on_a_busy_machine_only_a_certain_gain_counts(track, monkeypatch, copy, winner):
    waiting(track, monkeypatch, {"native": [0.75], "copy": [0.2]})
    decision = decide(track.race(native=4.0, copy=copy))
    assert decision.choice.strategy == winner
    assert [condition.kind for condition in decision.conditions] == ["busy"]
    assert "1 s (disturbed)" in decision.trials[0].reason


def test_waits_that_add_up_to_more_than_the_run_hide_no_clear_winner(track, monkeypatch):
    waiting(track, monkeypatch, {"native": [1.3], "copy": [1.3]})
    monkeypatch.setattr(time, "thread_time", lambda: track.now / 3)
    assert decide(track.race(native=0.09, copy=0.003)).choice.strategy == "copy"


def test_a_disturbed_short_run_is_tried_until_one_is_not(track, monkeypatch):
    waiting(track, monkeypatch, {"copy": [0.5, 0.5, 0.0] * 20})
    race = track.race(budget=0.0, native=0.016, copy=[0.02, *[0.02, 0.02, 0.005] * 20])
    race.time_newcomers()
    assert race.best_seconds() == pytest.approx(0.005)


def test_waiting_for_a_core_is_not_charged(track, monkeypatch):
    monkeypatch.setattr(load, "seconds_waited", lambda: 0.75 * track.now)
    budget = Budget(2.0)
    track.now += 4
    assert budget.left() == 1.0


def test_one_disturbed_sample_is_left_out_and_makes_nothing_provisional(track, monkeypatch):
    waiting(track, monkeypatch, {"copy": [0.0, 0.9, 0.0]})
    race = track.race(budget=0.0, native=1.5, copy=[1.0, 1.0, 9.0, 1.0])
    race.run_final()
    assert (race.decide().reason, race.decide().conditions) == ("1.50x the plain call's speed", ())


def test_running_out_of_memory_makes_the_decision_provisional(track):
    decision = decide(track.race(native=1.0, copy=torch.OutOfMemoryError("full")))
    assert [condition.kind for condition in decision.conditions] == ["memory"]


def test_one_cold_sample_does_not_drop_the_best_candidate(track):
    race = track.race(budget=20.0, native=0.6, cold=[1.3, 1.25, 0.2], near=0.8, other=0.9)
    race.run(rounds=3)
    race.run_final()
    assert decided(race).choice.strategy == "cold"


def test_no_collection_of_garbage_counts_to_a_candidate(track):
    def littering():
        track.now += 1.0 + 100 * gc.isenabled()

    race = track.race(native=2.0)
    race.enter(Candidate("graph", "graph", None, littering))
    race._timings[-1].warm_up = 1.0
    race.run_final()
    assert race.decide().winner.name == "graph" and gc.isenabled()
