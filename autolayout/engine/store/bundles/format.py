"""The bundle: plans in one sorted JSON file, a plan to a line."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic_core import ValidationError

from autolayout.engine.store.records import (
    FORMAT_VERSION,
    Entry,
    NewerRecordError,
    RecordError,
    entry_from_data,
    newer_version,
    parsed_record,
    with_numeric_version,
)
from autolayout.support.files.faults import first_fault
from autolayout.support.files.json_text import FileError, parse_json, quoted
from autolayout.support.files.validation import validator
from autolayout.units import format_bytes

MAX_BYTES = 256 * 2**20
MAX_PLANS = 100_000
FORMAT = "autolayout-bundle"
_OWN_FIELDS = ("format", "version", "plans")


@dataclass
class BundleRecord:
    """Further fields are notes, which a merge keeps."""

    format: Literal["autolayout-bundle"]
    version: Literal[1]  # Of this outer object; each plan has its own.
    # Each plan is validated alone, so that one bad plan does not cost the others.
    plans: Annotated[list[Any], ("max_length", MAX_PLANS)]


@dataclass(frozen=True)
class Refusal:
    """Something that was not taken: its file and place there, and the reason."""

    place: str
    reason: str
    is_newer: bool = False  # It is intact, and a later release can read it.

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@dataclass
class Checked:
    """Records, sorted by what can be done with them."""

    entries: list[Entry] = field(default_factory=list)
    newer: list[Any] = field(default_factory=list)  # Refused, but to be kept as they are.
    refused: list[Refusal] = field(default_factory=list)


class NewerBundleError(FileError):
    """A later release wrote the bundle. It is skipped, and never changed."""


@dataclass(frozen=True)
class Bundle:
    """A bundle whose records, parsed JSON or the bytes of a line, are not yet validated."""

    name: str
    records: list[Any]
    notes: dict[str, Any] = field(default_factory=dict)

    def check(self, indices: Iterable[int] | None = None) -> Checked:
        """Validate some records, or all."""
        checked = Checked()
        for index in range(len(self.records)) if indices is None else indices:
            record = self.records[index]
            try:
                if isinstance(record, bytes):
                    record = parsed_record(record.decode(errors="replace"))
                checked.entries.append(entry_from_data(record))
            except RecordError as error:
                place = f"{self.name}: plan {index + 1}"
                if isinstance(record, dict) and "name" in record:
                    place += f" ({quoted(record['name'])})"
                is_newer = isinstance(error, NewerRecordError)
                checked.refused.append(Refusal(place, str(error), is_newer))
                if is_newer:
                    checked.newer.append(record)
        return checked


def parse_bundle(data: bytes, name: str) -> Bundle:
    """Read a bundle. A single plan, a list of plans or of bundles, reads like one."""
    value = parse_json(data, name)
    records: list[Any] = []
    notes: dict[str, Any] = {}
    items = value if isinstance(value, list) else [value]
    if items and not any(_is_plan(item) or _is_envelope(item) for item in items):
        is_workload = isinstance(items[0], dict) and "equation" in items[0]
        hint = "it is a workload, for `autolayout tune`" if is_workload else 'it has no "plans"'
        raise FileError(f"{name} is not a bundle: {hint}")
    for item in items:
        if _is_envelope(item):
            records += _envelope(item, name).plans
            notes.update({x: note for x, note in item.items() if x not in _OWN_FIELDS})
        else:
            records.append(item)
    if len(records) > MAX_PLANS:
        raise FileError(f"{name} holds {len(records):,} plans; the limit is {MAX_PLANS:,}")
    return Bundle(name, records, notes)


def _is_plan(value: Any) -> bool:
    return isinstance(value, dict) and not {"checksum", "choice"}.isdisjoint(value)


def _is_envelope(value: Any) -> bool:
    return isinstance(value, dict) and ("plans" in value or value.get("format") == FORMAT)


def _envelope(data: dict[str, Any], name: str) -> BundleRecord:
    if version := newer_version(data):
        raise NewerBundleError(f"{name}: {NewerRecordError(version)}")
    if _is_plan(data.get("plans")):
        data = {**data, "plans": [data["plans"]]}
    try:
        known = {x: value for x, value in with_numeric_version(data).items() if x in _OWN_FIELDS}
        return validator(BundleRecord)(known)
    except ValidationError as error:
        raise FileError(f"{name}: {first_fault(error)}") from None


def best_entries(entries: Iterable[Entry]) -> dict[str, Entry]:
    """The highest-ranking entry of each spec, by key."""
    best: dict[str, Entry] = {}
    for entry in entries:
        if entry.key not in best or entry.rank > best[entry.key].rank:
            best[entry.key] = entry
    return best


def bundle_bytes(
    entries: Iterable[Entry], newer: Sequence[Any] = (), notes: dict[str, Any] | None = None
) -> bytes:
    """The file for these plans: the same bytes in whatever order they come."""
    best = sorted(best_entries(entries).values(), key=lambda e: (e.spec.kind, e.spec.target, e.key))
    lines = [entry.text for entry in best]
    lines += sorted({json.dumps(record, separators=(",", ":")) for record in newer})
    head = {"format": FORMAT, "version": FORMAT_VERSION, **(notes or {})}
    text = "".join(f" {json.dumps(name)}: {json.dumps(value)},\n" for name, value in head.items())
    body = ",".join(f"\n  {line}" for line in lines)
    data = f'{{\n{text} "plans": [{body}\n ]\n}}\n'.encode()
    if len(lines) > MAX_PLANS or len(data) > MAX_BYTES:
        raise FileError(
            f"{len(lines):,} plans of {format_bytes(len(data))} do not fit in a bundle, which "
            f"holds {MAX_PLANS:,} plans or {format_bytes(MAX_BYTES)}; prune the store"
        )
    return data


def describe_refusals(refused: Sequence[Refusal]) -> str:
    """One line for a warning."""
    more = f" (and {len(refused) - 1:,} more)" if len(refused) > 1 else ""
    return f"skipped {refused[0]}{more}"
