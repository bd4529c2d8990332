"""Finds a call's plans in a bundle without validating, or even parsing, all the others."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.store.bundles.format import (
    MAX_PLANS,
    Bundle,
    Refusal,
    bundle_bytes,
    parse_bundle,
)
from autolayout.engine.store.records import FORMAT_VERSION, Entry, with_numeric_version
from autolayout.support.interrupts import own

Target = tuple[str, str]

_HEAD, _TAIL = bundle_bytes([]).split(b"[")
_PLAIN = rb'"([ !#-\[\]-~]*)"'  # A string without escapes.
_LINE = re.compile(rb'  \{"version":1,"kind":%b,"name":%b,"target":%b,' % (_PLAIN, _PLAIN, _PLAIN))


@dataclass
class Index:
    """The records of one bundle by target. Each is validated when it is first asked for."""

    bundle: Bundle
    refused: list[Refusal] = field(default_factory=list)
    _positions: dict[Target | None, list[int]] = field(default_factory=lambda: defaultdict(list))
    _entries: dict[int, list[Entry]] = field(default_factory=dict)

    @classmethod
    def parse(cls, data: bytes, name: str) -> "Index":
        index = cls(_as_lines(data, name) or parse_bundle(data, name))
        for position, record in enumerate(index.bundle.records):
            index._positions[_target_of(record)].append(position)
        index._checked(index._positions[None])
        return index

    def of_call(self, spec: ArgumentSpec) -> list[Entry]:
        """The plans of this call, on any machine."""
        positions, records = self._positions.get((spec.kind, spec.target), []), self.bundle.records
        fields = json.dumps(dict(sorted(spec.fields)), separators=(",", ":")).encode()
        likely = [p for p in positions if isinstance(records[p], bytes) and fields in records[p]]
        entries = self._checked(likely or positions)
        return [entry for entry in entries if entry.spec.call_key == spec.call_key]

    def of_target(self, spec: ArgumentSpec, limit: int) -> list[Entry]:
        return self._checked(self._positions.get((spec.kind, spec.target), [])[:limit])

    def everything(self) -> list[Entry]:
        return self._checked(list(range(len(self.bundle.records))))

    def _checked(self, positions: list[int]) -> list[Entry]:
        for position in positions:
            if position not in self._entries:
                checked = self.bundle.check([position])
                self._entries[position] = checked.entries
                self.refused += checked.refused
        return [entry for position in positions for entry in self._entries[position]]


def _as_lines(data: bytes, name: str) -> Bundle | None:
    """A bundle that is laid out as an export left it, with its records as unparsed lines."""
    if not (data.startswith(_HEAD + b"[\n") and data.endswith(_TAIL)):
        return None
    records: list[object] = []
    lines = data.split(b"\n")[_HEAD.count(b"\n") + 1 : -_TAIL.count(b"\n")]
    for line in lines:
        if not (line.startswith(b'  {"version":') and line.endswith((b"}", b"},"))):
            return None
        records.append(line.removesuffix(b","))
    return Bundle(name, records) if len(records) <= MAX_PLANS else None


def _target_of(record: object) -> Target | None:
    if isinstance(record, bytes):
        if match := _LINE.match(record):
            return match[1].decode(), match[3].decode()
        try:
            record = parse_bundle(record, "").records[0]
        except own(ValueError, IndexError):
            return None
    if isinstance(record, dict) and with_numeric_version(record).get("version") == FORMAT_VERSION:
        kind, target = record.get("kind"), record.get("target")
        if isinstance(kind, str) and isinstance(target, str):
            return kind, target
    return None
