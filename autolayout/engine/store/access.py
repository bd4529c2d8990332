"""The store as the dispatcher sees it: the local plans and the bundles to read, as one."""

import atexit
import functools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from os.path import dirname

from autolayout.engine.plan import Plan
from autolayout.engine.spec.argument_spec import ArgumentSpec, Machine
from autolayout.engine.store.bundles.format import best_entries
from autolayout.engine.store.bundles.index import Index
from autolayout.engine.store.bundles.sources import BundleSource
from autolayout.engine.store.local.plans import LocalPlans
from autolayout.engine.store.network import SharedBundle
from autolayout.engine.store.records import (
    Entry,
    RecordError,
    call_prefix,
    entry_of,
    row_key,
    target_prefix,
)
from autolayout.errors import AutolayoutWarning, warn_once
from autolayout.settings import Settings
from autolayout.support.files.folders import locate
from autolayout.support.files.locations import absolute
from autolayout.support.interrupts import own

_MAX_SPECS_LIKE = 1000

_sources: dict[str, BundleSource] = {}


@dataclass(frozen=True)
class Store:
    """Plans by spec. No method raises: a fault costs a warning."""

    local: LocalPlans
    shared: SharedBundle | None
    sources: tuple[BundleSource, ...] = ()
    repair: bool = True  # In a mode that never stores, a lookup writes nothing.

    def of_this_machine(self, spec: ArgumentSpec) -> list[Plan]:
        """The plans of this call on this kind of machine, in the store and the bundles, by rank."""
        return [replace(entry.plan(), spec=spec) for entry in self._own(spec)]

    def replaced_by_put(self, spec: ArgumentSpec) -> list[Plan]:
        """Those of them that are in the store itself. A bundle that is read never changes."""
        return [entry.plan() for entry in self.local.entries(row_key(spec), repair=self.repair)]

    def get(self, spec: ArgumentSpec) -> Plan | None:
        """The best plan of this call on this kind of machine."""
        return next(iter(self.of_this_machine(spec)), None)

    def put(self, plan: Plan) -> None:
        """Keep a plan, in place of any other of its spec."""
        try:
            entry = entry_of(plan, replacing=self._own(plan.spec))
        except RecordError as error:
            message = f"the plan of {plan.spec.name} cannot be stored: {error}"
            warn_once(("unstorable", plan.spec.target), message)
            return
        self.local.merge([entry], replacing=True)
        if self.shared is not None:
            self.shared.push([entry])

    def from_other_machines(self, spec: ArgumentSpec) -> list[Plan]:
        """Plans of this call on other kinds of machine, the most alike first."""
        others = [entry for entry in self._of_call(spec) if entry.spec.machine != spec.machine]
        others.sort(key=lambda entry: entry.rank, reverse=True)
        others.sort(key=lambda entry: _distance(entry.spec.machine, spec.machine))
        return [entry.plan() for entry in others]

    def specs_like(self, spec: ArgumentSpec) -> list[ArgumentSpec]:
        """Stored specs with the same kind and target: this call's, and a bounded number more."""
        specs = [entry.spec for entry in self._of_call(spec)]
        specs += self.local.specs(target_prefix(spec), _MAX_SPECS_LIKE, repair=self.repair)
        specs += [e.spec for e in self._read(lambda index: index.of_target(spec, _MAX_SPECS_LIKE))]
        return list({found.key: found for found in specs}.values())

    def entries(self) -> list[Entry]:
        """Every plan that a call could use."""
        self.sync()
        found = self.local.entries(repair=self.repair) + self._read(Index.everything)
        return list(best_entries(found).values())

    def merge(self, entries: Iterable[Entry]) -> int:
        """Take in plans, all or none. Returns how many were new or better."""
        entries = list(entries)
        self.sync()
        added = self.local.merge(entries)
        if self.shared is not None:
            self.shared.push(entries, now=True)
        return added

    def is_readable(self) -> bool:
        """Whether the database, if there is one, can be read now."""
        self.local.fault = ""
        mark = self.local.read(lambda reader: reader.mark(), repair=False)
        return mark is not None or not self.local.fault

    def sync(self) -> None:
        """Take in what other nodes have added to a cache folder on the network."""
        if self.shared is not None:
            self.shared.pull(self.repair)

    def _own(self, spec: ArgumentSpec) -> list[Entry]:
        found = {e.checksum: e for e in self._all_of_call(spec) if e.spec.machine == spec.machine}
        return sorted(found.values(), key=lambda entry: entry.rank, reverse=True)

    def _of_call(self, spec: ArgumentSpec) -> Iterable[Entry]:
        return best_entries(self._all_of_call(spec)).values()

    def _all_of_call(self, spec: ArgumentSpec) -> list[Entry]:
        self.sync()
        found = self.local.entries(call_prefix(spec), repair=self.repair)
        return found + self._read(lambda index: index.of_call(spec))

    def _read(self, query: Callable[[Index], list[Entry]]) -> list[Entry]:
        return [entry for source in self.sources for entry in source.find(query)]


def open_store(settings: Settings) -> Store:
    """The store that these settings name. Nothing is created until a plan is stored."""
    return _open(settings.cache_dir, settings.plans, settings.stores)


@functools.cache
def _open(cache_dir: str | None, plans: tuple[str, ...], repair: bool) -> Store:
    sources = tuple(_source(absolute(location)) for location in plans)
    return replace(_on_disk(cache_dir), sources=sources, repair=repair)


@functools.cache
def _on_disk(cache_dir: str | None) -> Store:
    try:
        folders = locate(cache_dir)
    except own(OSError, RuntimeError, ValueError) as error:
        return Store(LocalPlans(None, why_not=str(error)), None)
    local = LocalPlans(folders.database)
    shared = SharedBundle(folders.shared_bundle, local) if folders.shared_bundle else None
    store = Store(local, shared)
    atexit.register(_save_the_rest, store)
    return store


def _source(location: str) -> BundleSource:
    return _sources.get(location) or _sources.setdefault(location, BundleSource(location))


def forget_sources_of(bundle: str) -> bool:
    """Have the sources that hold a bundle read again. Returns whether there were any."""
    stale = [name for name in list(_sources) if name.rstrip("/") in (bundle, dirname(bundle))]
    for name in stale:
        _sources.pop(name, None)
    _open.cache_clear()
    return bool(stale)


def _save_the_rest(store: Store) -> None:
    store.local.save_the_rest()
    if store.shared is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("default", AutolayoutWarning)
            store.shared.push(now=True)


def _distance(theirs: Machine, ours: Machine) -> tuple[float, ...]:
    threads = sorted((max(theirs.threads, 1), max(ours.threads, 1)))
    return (
        theirs.accelerator != ours.accelerator,
        theirs.torch != ours.torch,
        theirs.capability != ours.capability,
        theirs.cpu != ours.cpu,
        threads[1] / threads[0],
    )
