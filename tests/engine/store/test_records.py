import json
import math
import socket
from dataclasses import replace

import pytest

from autolayout.engine.plan import NATIVE, Choice, Decision, Plan, Status, Trial
from autolayout.engine.store.privacy import scrubbed
from autolayout.engine.store.records import (
    NewerRecordError,
    RecordError,
    entry_from_data,
    entry_from_text,
    entry_of,
)
from tests.engine.store.samples import one_warning, plan, spec, store


def test_a_plan_survives_the_round_trip():
    decision = replace(plan().decision, choice=Choice("compiled", {"é": [None]}), fallback=NATIVE)
    loaded = entry_from_text(entry_of(Plan(spec(), "full", decision)).text).plan()
    assert (loaded.decision, loaded.effort, loaded.spec.key) == (decision, "full", spec().key)


@pytest.mark.parametrize("seconds", [math.inf, math.nan, -1.0])
def test_a_time_that_json_cannot_hold_is_left_out(seconds):
    decision = Decision(NATIVE, "", (Trial("native", "native", Status.WON, seconds),))
    assert entry_of(Plan(spec(), "quick", decision)).plan().decision.trials[0].seconds is None


@pytest.mark.parametrize("value", [object(), math.nan])
def test_a_recipe_that_is_not_json_costs_a_warning(value):
    with one_warning("cannot be stored"):
        store().put(plan(choice=Choice("lowered", {"x": value})))
    assert store().get(spec()) is None


@pytest.mark.parametrize(
    "old, new",
    [
        ('"block":64', '"block":65'),
        ("1000000", "1000001"),
        ('"threads":4', '"threads":8'),
        ('"0x64"', '"0x32"'),
        ('"normal"', '"full"'),
        ('"float32"', '"fp64"'),
    ],
)
def test_any_altered_value_is_noticed(old, new):
    text = entry_of(plan()).text
    assert old in text
    with pytest.raises(RecordError, match="checksum"):
        entry_from_text(text.replace(old, new))


def test_reformatting_keeps_the_checksum():
    entry = entry_of(plan())
    text = json.dumps(json.loads(entry.text), indent=4, sort_keys=True).replace("2.0\n", "2\n")
    assert '"share": 2\n' in text
    assert entry_from_text(text).plan() == entry.plan()


def test_a_newer_record_is_told_from_a_damaged_one():
    with pytest.raises(NewerRecordError, match="version is 2"):
        entry_from_data({"version": 2, "anything": "else"})


@pytest.mark.parametrize(
    "text, expected",
    [
        ("OSError: cannot open '/home/ada/x.so'", "OSError: cannot open '<path>'"),
        (r"in C:\Users\ada\model.py line 3", "in <path> line 3"),
        ("see ~/runs/7 and data/train.bin", "see <path> and <path>"),
        ("GET https://user:pw@example.org/x failed", "GET <path> failed"),
        ("bad value tensor([1.5, 2.5])", "bad value <data>"),
        ("3/4 done at 12 GB/s, and/or 2.00x", "3/4 done at 12 GB/s, and/or 2.00x"),
    ],
)
def test_reasons_are_scrubbed(text, expected):
    assert scrubbed(text) == expected


def test_a_record_holds_no_path_and_no_host_name():
    key = replace(spec(), fields=(("checkpoint", "'/home/ada/weights.pt'"),))
    trial = Trial(
        "compiled", "compiled", Status.REJECTED, reason=f"{socket.gethostname()}: /home/ada/c"
    )
    stored = Plan(key, "quick", Decision(NATIVE, "failed in /home/ada/src", (trial,)))
    entry = entry_of(stored)
    assert "ada" not in entry.text.replace(entry.checksum, "").replace(key.fields[0][1], "")
    assert entry.plan().decision.trials[0].reason == "<host>: <path>"
    store().put(stored)
    assert store().get(key) is not None
    assert store().get(replace(key, fields=(("checkpoint", "'/home/bob/weights.pt'"),))) is None
