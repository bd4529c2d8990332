"""Selecting stored plans, and a line about each."""

import importlib.metadata
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta, timezone
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from autolayout.cli import output
from autolayout.engine.plan import Source
from autolayout.engine.report import Report

if TYPE_CHECKING:
    from autolayout.engine.store.records import Entry

_ID_LENGTH = 10
_MIN_ID_LENGTH = 6  # A shorter pattern, such as "ab", is part of an equation.


def plan_id(entry: "Entry") -> str:
    return entry.spec.key[:_ID_LENGTH]


def matching(entries: "Iterable[Entry]", pattern: str | None) -> "list[Entry]":
    """The entries whose id starts with `pattern` or whose name has it, sorted by name."""
    text = (pattern or "").replace(" ", "")
    found = (
        entry
        for entry in entries
        if text in entry.spec.name.replace(" ", "")
        or (len(text) >= _MIN_ID_LENGTH and entry.spec.key.startswith(text))
    )
    return sorted(found, key=lambda entry: (entry.spec.name, entry.key))


def timings(report: Report) -> tuple[float | None, float | None, float | None]:
    """The seconds of the plain call and of the strategy in use, and the gain, where timed."""
    rows = [row for row in report.rows() if row["seconds"]]
    plain, winner = (
        min((row["seconds"] for row in rows if row["strategy"] == name), default=None)
        for name in ("native", report.winner)
    )
    return plain, winner, plain / winner if plain and winner else None


def overview(entry: "Entry") -> dict[str, Any]:
    decision = entry.plan().decision
    return {
        "id": plan_id(entry),
        "kind": entry.spec.kind,
        "name": entry.spec.name,
        "winner": decision.choice.strategy,
        "gain": timings(Report.of(entry.spec, Source.CACHE, decision))[2],
        "effort": entry.effort,
        "provisional": [condition.text for condition in decision.conditions],
        "created": entry.created,
        "fields": dict(entry.spec.fields),
        "machine": asdict(entry.spec.machine),
    }


def print_overview(entries: "list[Entry]") -> None:
    """A table of plans, and under it the kinds of machine that it refers to by number."""
    machines = {machine: n for n, machine in enumerate({e.spec.machine: 0 for e in entries}, 1)}
    rows = []
    for entry in entries:
        plan = overview(entry)
        sizes = " ".join(v for name, v in entry.spec.fields if name.endswith(".sizes"))
        dtypes = {v for name, v in entry.spec.fields if name.endswith(".dtype")}
        operands = (" ".join(sorted(dtypes)), sizes if len(sizes) <= 50 else f"{sizes[:47]}...")
        effort = plan["effort"] + ", provisional" * bool(plan["provisional"])
        result = (plan["winner"], output.gain(plan["gain"]), effort)
        rows.append((plan["id"], plan["name"], *operands, *result, machines[entry.spec.machine]))
    header = ("id", "call", "dtype", "sizes up to", "winner", "gain", "effort", "machine")
    output.print_table(header, rows, right=("gain", "machine"))
    for machine, number in machines.items():
        hardware = " with ".join(filter(None, (machine.cpu, machine.accelerator)))
        output.say(
            f"machine {number}: {hardware}, {machine.capability}, "
            f"torch {machine.torch}, threads: {machine.threads}"
        )


@dataclass(frozen=True)
class Selection:
    """Which plans `autolayout cache prune` removes."""

    pattern: str | None = None
    days: float | None = None
    other_torch: bool = False
    other_machines: bool = False
    max_bytes: int | None = None

    def select(self, entries: "list[Entry]") -> "list[Entry]":
        """Those that meet every condition given, then the oldest of the rest past the size."""
        chosen = self._meeting_all(entries)
        if self.max_bytes is not None:
            gone = {entry.key for entry in chosen}
            rest = [entry for entry in entries if entry.key not in gone]
            rest.sort(key=lambda entry: entry.created, reverse=True)
            totals = accumulate(len(entry.text) for entry in rest)
            chosen += [e for e, total in zip(rest, totals, strict=True) if total > self.max_bytes]
        return chosen

    def _meeting_all(self, entries: "list[Entry]") -> "list[Entry]":
        if not (self.pattern or self.days is not None or self.other_torch or self.other_machines):
            return []
        chosen = matching(entries, self.pattern)
        if self.days is not None:
            cutoff = datetime.now(timezone.utc) - timedelta(days=self.days)
            chosen = [entry for entry in chosen if entry.created_at < cutoff]
        version = ".".join(importlib.metadata.version("torch").split(".")[:2])
        if self.other_torch:
            chosen = [entry for entry in chosen if entry.spec.machine.torch != version]
        if self.other_machines:
            import torch

            from autolayout.engine.store.sharing import machines_here

            hardware = {
                e.key: replace(e.spec.machine, torch=version, threads=torch.get_num_threads())
                for e in chosen
            }
            here = machines_here(set(hardware.values()))
            chosen = [entry for entry in chosen if hardware[entry.key] not in here]
        return chosen
