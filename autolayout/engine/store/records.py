"""The plan record, format version 1: what a row of the store and a line of a bundle hold.

`cache_schema/plan.v1.schema.json` describes its fields. Every later release must read them, and a
change to them needs a new `FORMAT_VERSION`.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from typing import Annotated, Any, Literal

from pydantic_core import ValidationError

from autolayout.engine.plan import (
    Cause,
    Choice,
    Condition,
    Decision,
    Passing,
    Plan,
    Skip,
    Status,
    Trial,
)
from autolayout.engine.spec.argument_spec import ArgumentSpec, Machine
from autolayout.engine.store.privacy import scrubbed
from autolayout.settings import EFFORTS, Effort
from autolayout.support.files.faults import dtype_name, first_fault
from autolayout.support.files.json_text import MAX_DEPTH, is_deeper, quoted
from autolayout.support.files.validation import validator
from autolayout.support.interrupts import own, suppress
from autolayout.support.lazy import lazy

FORMAT_VERSION = 1
MAX_RECORD_BYTES = 4 * 2**20

_BUNDLE_DEPTH = 2  # The levels that a bundle puts around a record.
_CONDITION = "provisional"  # The status of a row of `trials` that holds a condition.
# Format 1 has no field for a cause or a skip, and marks them in the text of a reason. These marks
# are part of the format, so they stay as they are if the wording in `plan.py` changes.
_CAUSES: dict[Cause | None, tuple[str, str]] = {
    Cause.LEFT_ALONE: ("left alone: ", ""),
    Cause.GUIDED: ("", ", in a short race after a neighbouring bucket"),
    Cause.ADOPTED: ("", ", after a neighbouring bucket and not timed"),
}
_SKIPS: dict[str, str] = {
    Skip.KEEPS_LOSING: "it has gained nothing in other buckets of this call",
    Skip.NOTHING_TO_COPY: "no argument would be copied",
    Skip.BUDGET_SPENT: "the tuning budget was spent",
}
_TIME = "%Y-%m-%dT%H:%M:%S.%fZ"

_TIME_PATTERN = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]{6}Z$"

Count = Annotated[int, ("ge", 0), ("le", 2**63)]


class RecordError(ValueError):
    """A record cannot be used."""


class NewerRecordError(RecordError):
    """A later release wrote the record. It is skipped, and never changed."""

    def __init__(self, version: int) -> None:
        super().__init__(
            f"its format version is {version}, and this release reads up to {FORMAT_VERSION}"
        )
        self.version = version


@dataclass
class ChoiceRecord:
    strategy: str
    recipe: dict[str, Any]


@dataclass
class TrialRecord:
    name: str
    strategy: str
    status: str
    nanoseconds: Count | None = None
    peak_bytes: Count | None = None
    copied_bytes: Count | None = None
    reason: str = ""


@dataclass(kw_only=True)
class PlanRecord:
    version: Literal[1]
    kind: str
    name: str
    target: str
    fields: dict[str, str]
    machine: Machine
    effort: Effort
    replaces: Effort | None = None
    created: Annotated[str, ("pattern", _TIME_PATTERN)]
    choice: ChoiceRecord
    fallback: ChoiceRecord | None = None
    reason: str
    trials: list[TrialRecord]
    checksum: Annotated[str, ("pattern", "^[0-9a-f]{32}$")]


@dataclass(frozen=True)
class Entry:
    """A record whose checksum holds, as compact text and with what orders it."""

    spec: ArgumentSpec
    effort: str
    standing: str  # Its effort or, if that was higher, the effort of the plan that it replaced.
    created: str
    checksum: str
    text: str
    is_lasting: bool

    @property
    def rank(self) -> tuple[bool, int, str, str]:
        """Of two plans for one spec the higher stays. The order is total, so merges commute."""
        return self.is_lasting, EFFORTS.index(self.standing), self.created, self.checksum

    @property
    def created_at(self) -> datetime:
        return _moment(self.created)

    @lazy
    def key(self) -> str:
        return row_key(self.spec)

    def plan(self) -> Plan:
        data = json.loads(self.text)
        trials = tuple(_trial(row) for row in data["trials"] if row["status"] != _CONDITION)
        conditions = tuple(_condition(row) for row in data["trials"] if row["status"] == _CONDITION)
        choice = Choice(**data["choice"])
        fallback = data.get("fallback") and Choice(**data["fallback"])
        decision = _with_cause(Decision(choice, data["reason"], trials, fallback, conditions))
        return Plan(self.spec, self.effort, decision, self.created_at.timestamp())


def target_prefix(spec: ArgumentSpec) -> str:
    """What the keys of one function or equation start with."""
    return hashlib.sha256(json.dumps([spec.kind, spec.target]).encode()).hexdigest()[:16] + "/"


def call_prefix(spec: ArgumentSpec) -> str:
    """What the keys of one call start with, on every machine."""
    return f"{target_prefix(spec)}{spec.call_key}/"


def row_key(spec: ArgumentSpec) -> str:
    return f"{call_prefix(spec)}{spec.key}/v{FORMAT_VERSION}"


def entry_of(plan: Plan, replacing: Sequence[Entry] = ()) -> Entry:
    """The record of a new plan. It outranks those that it is `replacing`, whatever their efforts
    and clocks, except that no provisional plan outranks a lasting one.
    """
    spec, decision = plan.spec, plan.decision
    created, replaces = datetime.now(timezone.utc), None
    for old in replacing:
        created = max(created, old.created_at + timedelta(microseconds=1))
        is_rival = old.is_lasting != bool(decision.conditions)
        if is_rival and EFFORTS.index(old.standing) > EFFORTS.index(replaces or plan.effort):
            replaces = old.standing
    rows = [*map(_trial_data, decision.trials), *map(_condition_data, decision.conditions)]
    start, end = _CAUSES.get(decision.cause, ("", ""))
    try:
        data = {
            "version": FORMAT_VERSION,
            "kind": spec.kind,
            "name": spec.name,
            "target": spec.target,
            "fields": dict(spec.fields),
            "machine": vars(spec.machine),
            "effort": plan.effort,
            "replaces": replaces,
            "created": created.strftime(_TIME),
            "choice": vars(decision.choice),
            "fallback": decision.fallback and vars(decision.fallback),
            "reason": start + scrubbed(decision.reason) + end,
            "trials": rows,
            "checksum": "0" * 32,
        }
        data = _validated(json.loads(json.dumps(data)))
    except own(TypeError, ValueError) as error:
        raise RecordError(str(error)) from None
    return _entry({**data, "checksum": checksum(data)})


def entry_from_text(text: str) -> Entry:
    """Validate a row of the store."""
    return entry_from_data(parsed_record(text))


def parsed_record(text: str) -> Any:
    try:
        data = json.loads(text)
    except own(ValueError, RecursionError):
        raise RecordError("it is not JSON") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and is_deeper(data, MAX_DEPTH):
        raise RecordError("it is nested too deeply")
    return data


def entry_from_data(data: Any) -> Entry:
    """Validate parsed JSON."""
    if not isinstance(data, dict):
        raise RecordError(f"it should be an object, not {quoted(data)}")
    if version := newer_version(data):
        raise NewerRecordError(version)
    data = _validated(data)
    if checksum(data) != data["checksum"]:
        data["fields"] = {name: _respelt(name, value) for name, value in data["fields"].items()}
        if checksum(data) != data["checksum"]:
            raise RecordError('field "checksum": it does not match, so the plan was altered')
    return _entry(data)


def _entry(data: dict[str, Any]) -> Entry:
    if is_deeper([data["choice"], data.get("fallback")], MAX_DEPTH - _BUNDLE_DEPTH):
        raise RecordError("it is nested too deeply")
    text = json.dumps(data, separators=(",", ":"))
    if len(text) > MAX_RECORD_BYTES:
        raise RecordError(f"it is larger than the limit of {MAX_RECORD_BYTES // 2**20} MiB")
    fields, machine = tuple(data["fields"].items()), Machine(**data["machine"])
    spec = ArgumentSpec(data["kind"], data["target"], fields, machine, data["name"])
    standing = max(data["effort"], data.get("replaces", EFFORTS[0]), key=EFFORTS.index)
    lasting = all(row["status"] != _CONDITION for row in data["trials"])
    return Entry(spec, data["effort"], standing, data["created"], data["checksum"], text, lasting)


def newer_version(data: dict[str, Any]) -> int | None:
    """The format version of a record or bundle, if this release is too old for it."""
    version = with_numeric_version(data).get("version")
    return version if isinstance(version, int) and version > FORMAT_VERSION else None


def with_numeric_version(data: dict[str, Any]) -> dict[str, Any]:
    version = data.get("version")
    if isinstance(version, str) and version.isdecimal() and len(version) < 10:
        return {**data, "version": int(version)}
    return data


def checksum(data: dict[str, Any]) -> str:
    """It catches accidents and edits, and is no signature. Reformatting does not change it."""
    content = {name: value for name, value in data.items() if name != "checksum"}
    for name in ("choice", "fallback"):
        if name in content:
            content[name] = _whole_numbers(content[name])
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _validated(data: dict[str, Any]) -> dict[str, Any]:
    try:
        data = validator(PlanRecord, as_dicts=True)(_as_written(data))
    except ValidationError as error:
        raise RecordError(first_fault(error)) from None
    with suppress(ValueError):
        if _moment(data["created"]).year <= 9000:
            return {**data, "fields": dict(sorted(data["fields"].items()))}
    raise RecordError('field "created": should be a time')


def _as_written(data: dict[str, Any]) -> dict[str, Any]:
    """Undo what tools do that read JSON and write it again: quoted numbers, local times."""
    data, created = with_numeric_version(data), data.get("created")
    if isinstance(created, str) and (len(created), created[10:11]) != (27, "T"):
        with suppress(ValueError, OverflowError):
            return {**data, "created": _moment(created).astimezone(timezone.utc).strftime(_TIME)}
    return data


def _whole_numbers(value: Any) -> Any:
    """Tools such as jq write `2.0` as `2`."""
    if isinstance(value, dict):
        return {name: _whole_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise RecordError(f'field "recipe": {value} is not a JSON number')
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _respelt(name: str, value: str) -> str:
    return (dtype_name(value) or value) if name.endswith(("dtype", "autocast")) else value


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def _with_cause(decision: Decision) -> Decision:
    """Take the mark of a cause out of a stored reason."""
    for cause, (start, end) in _CAUSES.items():
        if decision.reason.startswith(start) and decision.reason.endswith(end):
            reason = decision.reason.removeprefix(start).removesuffix(end)
            marked = replace(decision, reason=reason, cause=cause)
            # Earlier releases marked a plan that they adopted untimed as one from a short race.
            return marked.after_neighbour() if cause is Cause.GUIDED else marked
    return decision


def _trial(row: dict[str, Any]) -> Trial:
    nanoseconds, reason = row.pop("nanoseconds", None), row.get("reason", "")
    row["status"] = next((x for x in Status if x == row["status"]), Status.UNKNOWN)
    row["reason"] = next((skip for skip, text in _SKIPS.items() if text == reason), reason)
    return Trial(**row, seconds=None if nanoseconds is None else nanoseconds / 1e9)


def _trial_data(trial: Trial) -> dict[str, Any]:
    data = {**vars(trial), "reason": _SKIPS.get(trial.reason) or scrubbed(trial.reason)}
    seconds = data.pop("seconds")
    timed = seconds is not None and 0 <= seconds < 1e9
    return {**data, "nanoseconds": round(seconds * 1e9) if timed else None}


def _condition(row: dict[str, Any]) -> Condition:
    kind = next((x for x in Passing if x == row["name"]), Passing.UNKNOWN)
    return Condition(kind, row.get("reason", ""), row.get("peak_bytes"))


def _condition_data(condition: Condition) -> dict[str, Any]:
    row = {"name": condition.kind, "strategy": "", "status": _CONDITION}
    return {**row, "peak_bytes": condition.nbytes, "reason": scrubbed(condition.text)}
