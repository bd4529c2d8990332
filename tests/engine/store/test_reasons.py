"""Reasons and words that code acts on: as enums in memory, and as text in records and reports."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from autolayout.engine.plan import (
    NATIVE,
    Cause,
    Condition,
    Decision,
    Passing,
    Plan,
    Skip,
    Source,
    Status,
    Trial,
)
from autolayout.engine.report import Report
from autolayout.engine.store.records import checksum, entry_from_data, entry_of
from tests.engine.store.samples import spec

RELEASED = Path(__file__).parents[2] / "released"
TIMED = (Trial("native", "native", Status.WON, 0.5),)


def stored(decision, **changes):
    """The decision as it is read from a record, in which `changes` replace fields."""
    data = json.loads(entry_of(Plan(spec(), "normal", decision)).text) | changes
    return entry_from_data({**data, "checksum": checksum(data)}).plan().decision


@pytest.mark.parametrize("cause", [None, Cause.LEFT_ALONE, Cause.GUIDED, Cause.ADOPTED])
def test_a_record_keeps_every_enum(cause):
    skipped = [Trial("a", "a", Status.SKIPPED, reason=skip) for skip in Skip]
    trials = (*TIMED, *skipped, *(Trial("b", "b", status) for status in Status))
    conditions = tuple(Condition(kind, "for now", 7) for kind in Passing)
    read = stored(decision := Decision(NATIVE, "it is so", trials, None, conditions, cause))
    assert read == decision and read.cause is cause
    assert {type(trial.status) for trial in read.trials} == {Status}
    assert {type(condition.kind) for condition in read.conditions} == {Passing}
    assert sum(isinstance(trial.reason, Skip) for trial in read.trials) == len(Skip)


def test_the_released_bundles_have_their_causes_and_skips():
    bundles = [json.loads(path.read_text()) for path in RELEASED.rglob("bundle.json")]
    records = [record for bundle in bundles for record in bundle["plans"]]
    decisions = [entry_from_data(record).plan().decision for record in records]
    assert {x.reason for x in decisions if x.cause is Cause.LEFT_ALONE} == {
        "it writes to an argument",
        "it takes a ndarray, which a spec cannot see into",
    }
    assert [x.why for x in decisions] == [record["reason"] for record in records]
    trials = [trial for decision in decisions for trial in decision.trials]
    assert [x.reason for x in trials if isinstance(x.reason, Skip)] == [Skip.NOTHING_TO_COPY]
    assert {type(trial.status) for trial in trials} == {Status}


@pytest.mark.parametrize(
    ("text", "skip"),
    [
        ("it has gained nothing in other buckets of this call", Skip.KEEPS_LOSING),
        ("the tuning budget was spent", Skip.BUDGET_SPENT),
    ],
)
def test_the_other_skips_of_the_release_are_read(text, skip):
    row = {"name": "a", "strategy": "a", "status": "skipped", "reason": text}
    assert stored(Decision(NATIVE, ""), trials=[row]).trials[0].reason is skip


def test_a_short_race_of_the_release_in_which_nothing_was_timed_is_an_adoption():
    text = "the winner, in a short race after a neighbouring bucket"
    raced, adopted = (stored(Decision(NATIVE, "", x), reason=text) for x in (TIMED, ()))
    assert (raced.cause, raced.why) == (Cause.GUIDED, text)
    assert adopted.cause is Cause.ADOPTED and "not timed" in adopted.why


def test_the_words_of_a_later_release_are_read_as_unknown():
    rows = [
        {"name": "a", "strategy": "a", "status": "tied"},
        {"name": "heat", "strategy": "", "status": "provisional", "reason": "it was hot"},
    ]
    read = stored(Decision(NATIVE, ""), trials=rows)
    assert read.trials[0].status is Status.UNKNOWN
    assert read.conditions == (Condition(Passing.UNKNOWN, "it was hot"),)


def test_users_see_plain_strings():
    trials = (replace(TIMED[0], reason=Skip.BUDGET_SPENT),)
    report = Report.of(spec(), Source.CACHE, Decision(NATIVE, "it draws", trials))
    (row,) = report.rows()
    assert (report.source, row["status"]) == ("cache", "won")
    assert {type(x) for x in (report.source, report.reason, row["status"], row["reason"])} == {str}
    word = Status.WON
    assert [str(word), f"{word:>4}", repr(word), json.dumps({word: word})] == [
        "won",
        " won",
        "'won'",
        '{"won": "won"}',
    ]
