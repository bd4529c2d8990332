"""Finding stored plans by id or name, and a line about each."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from autolayout.cli import output
from autolayout.cli.timings import Timings

if TYPE_CHECKING:
    from autolayout.store.records import Entry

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


def overview(entry: "Entry") -> dict[str, Any]:
    decision = entry.plan().decision
    return {
        "id": plan_id(entry),
        "kind": entry.spec.kind,
        "name": entry.spec.name,
        "winner": decision.choice.strategy,
        "gain": Timings.of(decision.trials, decision.choice.strategy).gain,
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
