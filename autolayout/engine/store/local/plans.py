"""The plans on this machine's disk. A fault costs one warning, and memory takes over."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.store.bundles.format import best_entries
from autolayout.engine.store.local import database
from autolayout.engine.store.local.database import Database, Reader, Row, Writer
from autolayout.engine.store.records import Entry, NewerRecordError, RecordError, entry_from_text
from autolayout.errors import printable, summary, warn_once
from autolayout.support.files.folders import make_private
from autolayout.support.files.locks import file_lock
from autolayout.support.interrupts import finishing, own, suppress
from autolayout.support.tables import BoundedTable

T = TypeVar("T")

LOCK_PREFIX = "tuning-"

_MAX_REMEMBERED_SPECS = 20_000


def entry_in(row: Row) -> Entry:
    """The plan in a row, or a `RecordError`."""
    if row.text is None:
        raise RecordError("it is not JSON text")
    entry = entry_from_text(row.text)
    if entry.key != row.key:
        raise RecordError("it is filed under another spec")
    return entry


class LocalPlans:
    """The database of one folder, and the plans that could not be written to it.

    Without `repair`, a method leaves the disk as it finds it, damage included.
    """

    def __init__(self, folder: Path | None, why_not: str = "") -> None:
        self.database = None if folder is None else Database(folder)
        self.unsaved: dict[str, Entry] = {}
        self.fault = why_not  # Why the last write failed.
        self._seen = False
        self._specs: BoundedTable[ArgumentSpec | None] = BoundedTable(_MAX_REMEMBERED_SPECS)

    def entries(self, prefix: str = "", *, repair: bool) -> list[Entry]:
        """The plans whose keys start with `prefix`."""
        rows = self.read(lambda reader: reader.rows(prefix), repair) or []
        return self._valid(rows, repair) + self._unsaved(prefix)

    def specs(self, prefix: str, limit: int, *, repair: bool) -> list[ArgumentSpec]:
        """Up to `limit` specs with that prefix. A key fixes its spec, so each is read once."""
        known = self._specs.copy()

        def look(reader: Reader) -> tuple[list[str], list[Row]]:
            keys = reader.keys(prefix, limit)
            return keys, [row for key in keys if key not in known for row in reader.rows(key)]

        keys, rows = self.read(look, repair) or ([], [])
        valid = {entry.key: entry.spec for entry in self._valid(rows, repair)}
        for row in rows:
            known[row.key] = self._specs.remember(row.key, valid.get(row.key))
        stored = [spec for key in keys if (spec := known.get(key)) is not None]
        return stored + [entry.spec for entry in self._unsaved(prefix)[:limit]]

    def merge(
        self, entries: Iterable[Entry], mark: int | None = None, replacing: bool = False
    ) -> int:
        """Keep each entry that outranks the one there, or is `replacing` it. Returns how many."""
        offered = best_entries(entries)
        batch = best_entries([*self._unsaved(""), *offered.values()])
        forced = offered if replacing else {}
        batch.update(forced)

        def write(writer: Writer) -> int:
            if mark is not None:
                writer.set_mark(mark)
            return sum(
                _merge_row(writer, entry, key in forced) and key in offered
                for key, entry in batch.items()
            )

        added = self.write(write)
        if added is None:
            new = [key for key in offered if self.unsaved.get(key) != batch[key]]
            self.unsaved.update(batch)
            self._warn_unusable("written")
            return len(new)
        for key, entry in batch.items():
            self._specs.pop(key, None)
            if key in forced or self.unsaved.get(key, entry).rank <= entry.rank:
                self.unsaved.pop(key, None)
        return added

    def save_the_rest(self) -> None:
        """A last, silent try for plans that a lock or a full disk kept out."""
        if self.unsaved and self.database and self.database.path.exists():
            with suppress(Exception):
                with self.database.writing() as writer:
                    for entry in self._unsaved(""):
                        _merge_row(writer, entry)
                self.unsaved = {}

    def while_locked(
        self, spec: ArgumentSpec, wait_seconds: float, tune: Callable[[], T]
    ) -> T | None:
        """Run `tune`, or return None if another process is tuning `spec`."""
        if self.database is None:
            return tune()
        path = self.database.folder / f"{LOCK_PREFIX}{spec.key}.lock"
        with suppress(OSError):
            make_private(self.database.folder)
        ours = True

        def locked() -> T | None:
            nonlocal ours
            with file_lock(path, wait_seconds) as ours:
                return tune() if ours else None

        # Without its file, a lock that an interrupt left held stops nobody. Removing it is safe
        # although others may wait on it: each looks for the plan first.
        def remove() -> None:
            if ours:
                with suppress(OSError):
                    path.unlink()

        return finishing(locked, remove)

    def read(self, query: Callable[[Reader], T], repair: bool) -> T | None:
        """The answer to a query, or None if there is no usable database."""
        if self.database is None:
            return None
        identity, answer, foreign = None, None, False
        try:
            if (identity := self.database.identity()) is not None:
                with self.database.reading() as reader:
                    foreign = not self._seen and reader.has_foreign_settings()
                    answer = query(reader)
        except own(Exception) as error:
            if not self._recover(error, identity, repair):
                self._warn_unusable("read")
            return None
        was_seen, self._seen = self._seen, identity is not None
        if was_seen and identity is None:
            self._warn("damage", "was deleted, and starts empty")
        if foreign:
            if repair:
                self.write(lambda writer: True)  # Any write removes them.
            self._warn("damage", "held foreign settings, which were ignored")
        return answer

    def write(self, change: Callable[[Writer], T]) -> T | None:
        """Make a change and return its result, or None, with the cause in `fault`."""
        if self.database is None:
            return None
        for _ in range(2):
            identity = None
            try:
                identity = self.database.identity()
                with self.database.writing() as writer:
                    result = change(writer)
            except own(Exception) as error:
                if not self._recover(error, identity, repair=True):
                    break
            else:
                self._seen = True
                return result
        return None

    def forget(self) -> None:
        """Start afresh after the files were removed on purpose."""
        self._seen, self.unsaved = False, {}
        self._specs.clear()

    def _recover(self, error: Exception, identity: int | None, repair: bool) -> bool:
        """Deal with a damaged file. False if the trouble lies elsewhere."""
        self.fault = printable(getattr(error, "strerror", None) or error) or summary(error)
        if self.database is None or not database.is_damage(error):
            return False
        outcome = "is not used"
        if repair:
            with suppress(Exception):
                self.database.rebuild(identity)
                outcome = f"was set aside as {database.SET_ASIDE} and starts empty"
        self._warn("damage", f"is damaged ({self.fault}); it {outcome}")
        return True

    def _valid(self, rows: list[Row], repair: bool) -> list[Entry]:
        entries, damaged, newer = [], {}, None
        for row in rows:
            try:
                entries.append(entry_in(row))
            except NewerRecordError as error:
                newer = error
            except RecordError as error:
                damaged[row] = error
        if damaged:
            if repair:
                # Another process may have mended a row since it was read.
                self.write(lambda w: w.delete(r for r in damaged if r in w.rows(r.key)))
            cause = next(iter(damaged.values()))
            self._warn("damage", f"held a damaged plan, which was skipped: {cause}")
        if newer is not None:
            self._warn("newer", f"holds a plan that was skipped: {newer}")
        return entries

    def _unsaved(self, prefix: str) -> list[Entry]:
        return [entry for key, entry in self.unsaved.copy().items() if key.startswith(prefix)]

    def _warn_unusable(self, verb: str) -> None:
        outcome = "new plans are kept in memory, for this process only"
        self._warn("unusable", f"cannot be {verb} ({self.fault}); {outcome}")

    def _warn(self, topic: str, text: str) -> None:
        place = f" in {printable(self.database.folder)}" if self.database else ""
        warn_once((topic, place), f"the plan store{place} {text}")


def _merge_row(writer: Writer, entry: Entry, forced: bool = False) -> bool:
    for row in writer.rows(entry.key):
        if row.key != entry.key:
            continue
        if row.text == entry.text:
            return False
        try:
            if entry_in(row).rank >= entry.rank and not forced:
                return False
        except NewerRecordError as error:
            writer.set(f"{row.key.rpartition('/')[0]}/v{error.version}", row.text or "")
        except RecordError:
            pass
    writer.set(entry.key, entry.text)
    return True
