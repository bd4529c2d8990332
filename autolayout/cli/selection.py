"""Which plans `autolayout cache prune` removes."""

import importlib.metadata
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from itertools import accumulate

from autolayout.cli.plans import matching
from autolayout.store.records import Entry
from autolayout.store.sharing import machines_here


@dataclass(frozen=True)
class Conditions:
    pattern: str | None = None
    days: float | None = None
    other_torch: bool = False
    other_machines: bool = False
    max_bytes: int | None = None

    def select(self, entries: list[Entry]) -> list[Entry]:
        """Those that meet every condition given, then the oldest of the rest past the size."""
        chosen = self._meeting_all(entries)
        if self.max_bytes is not None:
            gone = {entry.key for entry in chosen}
            rest = [entry for entry in entries if entry.key not in gone]
            rest.sort(key=lambda entry: entry.created, reverse=True)
            totals = accumulate(len(entry.text) for entry in rest)
            chosen += [e for e, total in zip(rest, totals, strict=True) if total > self.max_bytes]
        return chosen

    def _meeting_all(self, entries: list[Entry]) -> list[Entry]:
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

            hardware = {
                e.key: replace(e.spec.machine, torch=version, threads=torch.get_num_threads())
                for e in chosen
            }
            here = machines_here(set(hardware.values()))
            chosen = [entry for entry in chosen if hardware[entry.key] not in here]
        return chosen
