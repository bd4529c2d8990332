"""`export_plans` and `import_plans`."""

import os
import warnings
from dataclasses import dataclass

from autolayout import settings
from autolayout.engine.spec.argument_spec import Machine
from autolayout.engine.store.access import forget_sources_of, open_store
from autolayout.engine.store.bundles import merging
from autolayout.engine.store.bundles.format import (
    Refusal,
    best_entries,
    describe_refusals,
    parse_bundle,
)
from autolayout.engine.store.records import Entry
from autolayout.errors import AutolayoutWarning
from autolayout.settings import Location
from autolayout.support.files import locations
from autolayout.support.tables import forget_bindings


@dataclass(frozen=True)
class Exported:
    """What an export did.

    Attributes:
        destination: The bundle.
        plans: How many plans it holds now.
        added: How many of those are new or better.
    """

    destination: str
    plans: int
    added: int

    def __str__(self) -> str:
        return f"{self.destination} holds {count(self.plans, 'plan')}, {self.added:,} new"


@dataclass(frozen=True)
class Imported:
    """What an import did.

    Attributes:
        fit: Plans for this kind of machine and thread count, which are used at once.
        hints: Plans for other kinds, which shorten tuning.
        refused: What was not taken, each with its `place` and `reason`.
        added: How many of the plans and hints were new or better.
    """

    fit: int
    hints: int
    refused: list[Refusal]
    added: int

    def __str__(self) -> str:
        return (
            f"{count(self.fit, 'plan')} for this machine, {count(self.hints, 'hint')}, "
            f"{len(self.refused):,} refused; {self.added:,} new"
        )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def export_plans(destination: Location) -> Exported:
    """Merge every plan that this process can use into a bundle, at a path or an fsspec URL.

    The write is atomic. If something that is not a bundle is there, or the bundle cannot be
    written, a `ValueError` says so and nothing changes.

    >>> import autolayout, tempfile, torch
    >>> _ = autolayout.einsum("ij,jk->ik", torch.rand(64, 64), torch.rand(64, 64))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     exported = autolayout.export_plans(f"{folder}/plans.json")
    ...     imported = autolayout.import_plans(f"{folder}/plans.json")
    >>> exported.plans == imported.fit + imported.hints
    True
    """
    location = merging.bundle_location(_location(destination, "destination"))
    entries = open_store(settings.current()).entries()
    with merging.export_lock(location):
        merge = merging.merge_into(location, entries)
    if forget_sources_of(locations.absolute(location)):
        forget_bindings()
    if merge.dropped:
        message = f"the export {describe_refusals(merge.dropped)}"
        warnings.warn(message, AutolayoutWarning, stacklevel=2)
    return Exported(locations.display_name(location), merge.total, merge.added)


def import_plans(source: Location) -> Imported:
    """Merge a bundle, or a folder of them, into the store, from a path or an fsspec URL.

    A plan that is damaged, or of a newer format, is refused with a warning, and the others are
    taken. A file that cannot be read as a bundle raises a `ValueError`, and nothing changes.
    """
    entries, refused = read_plans(source)
    imported = take_plans(entries, refused)
    if refused:
        warnings.warn(f"the import {describe_refusals(refused)}", AutolayoutWarning, stacklevel=2)
    return imported


def read_plans(source: Location) -> tuple[list[Entry], list[Refusal]]:
    """The valid plans at `source`, and the rest."""
    bundles, refused = merging.read_bundles(_location(source, "source"), parse_bundle)
    entries = []
    for bundle in bundles:
        checked = bundle.check()
        entries += checked.entries
        refused += checked.refused
    return entries, refused


def take_plans(entries: list[Entry], refused: list[Refusal]) -> Imported:
    entries = list(best_entries(entries).values())
    added = open_store(settings.current()).merge(entries) if entries else 0
    if added:
        forget_bindings()
    here = machines_here({entry.spec.machine for entry in entries})
    fit = sum(entry.spec.machine in here for entry in entries)
    return Imported(fit, len(entries) - fit, refused, added)


def machines_here(machines: set[Machine]) -> set[Machine]:
    """Those of `machines` that a call in this process could see."""
    if not machines:
        return set()
    import torch

    from autolayout.engine.spec.context import this_machine

    devices = [torch.device("cpu")]
    # Asking for an accelerator's model starts its driver, which a later fork would not survive.
    if any(machine.accelerator for machine in machines):
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None:
            indices = range(torch.accelerator.device_count())
            devices += [torch.device(accelerator.type, index) for index in indices]
    return machines & {this_machine(device) for device in devices}


def _location(value: object, what: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"the {what} must be a path or a URL, not {value!r}")
    text = os.fsdecode(value)
    if not text.strip():
        raise ValueError(f"the {what} is empty; give a path or a URL")
    return text if locations.is_url(text) else os.path.expanduser(text)
