"""Removing plans on purpose. Unlike a lookup, these raise when they cannot do their work."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autolayout.engine.store import network, usage
from autolayout.engine.store.access import Store
from autolayout.engine.store.local import database
from autolayout.engine.store.local.database import Reader, Row, Writer
from autolayout.engine.store.local.plans import LOCK_PREFIX, entry_in
from autolayout.engine.store.records import Entry, NewerRecordError, RecordError
from autolayout.support.interrupts import suppress

Selection = Callable[[list[Entry]], list[Entry]]


@dataclass(frozen=True)
class Pruned:
    """Counts of plans removed by choice, of damaged rows removed, and of plans that stay."""

    removed: int
    damaged: int
    kept: int


def prune(store: Store, select: Selection, dry_run: bool = False) -> Pruned:
    """Remove the plans that `select` picks, and all damage. Newer records stay."""
    store.sync()
    local = store.local
    removed: set[str] = set()

    def sort_out(reader: Reader) -> Pruned:
        rows: dict[str, Row] = {}
        entries, damaged = [], []
        for row in reader.rows():
            try:
                entries.append(entry_in(row))
                rows[row.key] = row
            except NewerRecordError:
                pass
            except RecordError:
                damaged.append(row)
        removed.update(entry.key for entry in select(entries))
        if isinstance(reader, Writer):
            reader.delete([*damaged, *(rows[key] for key in removed)])
        return Pruned(len(removed), len(damaged), len(entries) - len(removed))

    if dry_run or local.database is None or not local.database.path.exists():
        return local.read(sort_out, repair=False) or Pruned(0, 0, 0)
    if (pruned := local.write(sort_out)) is None:
        raise OSError(f"the plan store in {local.database.folder} cannot be changed: {local.fault}")
    if store.shared is not None and removed:
        store.shared.update([], without=removed)
    (local.database.folder / database.SET_ASIDE).unlink(missing_ok=True)
    with suppress(Exception):  # Another process's lock only delays the saving.
        local.database.compact()
    return pruned


def clear(store: Store) -> int:
    """Delete the files that the store made, and no others. Returns their size in bytes."""
    if store.local.database is None:
        return 0
    folder = store.local.database.folder
    names = [database.NAME + suffix for suffix in ("", *database.SIDE_FILES)]
    paths = [folder / name for name in (*names, database.SET_ASIDE, database.DRAFT, database.LOCK)]
    paths.append(folder / usage.NAME)
    paths += folder.glob(f"{LOCK_PREFIX}{'[0-9a-f]' * 32}.lock")
    if store.shared is not None:
        suffixes = ("", network.SET_ASIDE_SUFFIX, network.LOCK_SUFFIX)
        paths += [Path(f"{store.shared.path}{suffix}") for suffix in suffixes]
    freed = 0
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            size = path.lstat().st_size
            path.unlink()
            freed += size
    for emptied in {path.parent for path in paths}:
        with suppress(OSError):
            emptied.rmdir()
    store.local.forget()
    return freed
