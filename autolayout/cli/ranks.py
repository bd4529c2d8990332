"""Splitting a workload among the ranks that `torchrun` started, and merging what they found."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from autolayout import settings
from autolayout.engine.store.access import open_store
from autolayout.engine.store.records import entry_from_text

T = TypeVar("T")

# A rank with cheap cases waits this long for the others. torchrun itself notices a dead one.
_PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that tune together."""

    rank: int = 0
    size: int = 1

    def share(self, items: list[T]) -> list[T]:
        return items[self.rank :: self.size]

    def merge(self, results: list[T]) -> list[T]:
        """Every rank's results. Each rank's store gets the einsum plans of all."""
        if self.size == 1:
            return results
        store = open_store(settings.current())
        ours = {e.text for e in store.local.entries(repair=True) if e.spec.kind == "einsum"}
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, (results, ours))
        if theirs := {text for _, texts in parts for text in texts} - ours:
            store.merge(map(entry_from_text, theirs))
        dist.barrier()  # No rank goes on, and perhaps ends, before all have stored the plans.
        return [result for part, _ in parts for result in part]


@contextlib.contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """Join the other ranks. A `RANK` that a scheduler left in the environment starts nothing."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Ranks()
        return
    if torch.accelerator.is_available() and (devices := torch.accelerator.device_count()) > 1:
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", "0")) % devices)
    dist.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
