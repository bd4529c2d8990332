"""The diskcache database, treated as a file that anyone may have written.

Each operation has a connection of its own. Threads and forks then need no care, and a file
that was deleted or replaced is noticed. Opening a `diskcache.Cache` writes, and using one may
unpickle a row or open a file that it names. So diskcache only makes the tables, and we query them.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diskcache
from diskcache import core

from autolayout.engine.store.records import MAX_RECORD_BYTES
from autolayout.support.files.folders import make_private
from autolayout.support.files.locks import file_lock

SIZE_LIMIT = 512 * 2**20
WAIT_SECONDS = 3.0

NAME = core.DBNAME
SET_ASIDE = f"{NAME}.damaged"
DRAFT = f"{NAME}.new"
LOCK = f"{NAME}.lock"
SIDE_FILES = ("-journal", "-wal", "-shm")

# Nothing is mapped into memory, as a write-ahead log's index would be: truncating a mapped
# file kills its reader with SIGBUS.
_SETTINGS = {
    **core.DEFAULT_SETTINGS,
    "cull_limit": 0,
    "sqlite_auto_vacuum": 0,
    "sqlite_journal_mode": "delete",
    "sqlite_mmap_size": 0,
}
_KNOWN = (*_SETTINGS, *core.METADATA)
_FOREIGN = f"FROM Settings WHERE key NOT IN ({','.join('?' * len(_KNOWN))})"
_ROWS = (
    "SELECT rowid, CAST(key AS TEXT), CASE WHEN typeof(value) = 'text'"
    f" AND mode = {core.MODE_RAW} AND length(value) <= {MAX_RECORD_BYTES} THEN value END FROM Cache"
)
_INSERT = (
    "INSERT INTO Cache (key, raw, store_time, access_time, mode, value)"
    f" VALUES (:key, 1, :now, :now, {core.MODE_RAW}, :text)"
)
_RANGE = "WHERE key >= ? AND key < ?"
_DAMAGE = ("no such", "has no column", "malformed", "unsupported file format", "cannot modify")


@dataclass(frozen=True)
class Row:
    """A row of the database. Its text is None if it holds anything else, such as a pickle."""

    number: int
    key: str
    text: str | None


def is_damage(error: Exception) -> bool:
    """Whether the file is at fault, as opposed to the disk, its permissions or a lock."""
    if isinstance(error, sqlite3.OperationalError):
        return any(sign in str(error) for sign in _DAMAGE)
    return type(error) in (sqlite3.DatabaseError, sqlite3.IntegrityError)


class _Tables(diskcache.Cache):
    """Makes those of diskcache's tables, indexes and triggers that an open transaction lacks."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        # With the connection given, the folder goes unused; it only has to exist.
        super().__init__(os.sep, **{**_SETTINGS, "size_limit": SIZE_LIMIT})

    @property
    def _con(self) -> sqlite3.Connection:
        return self._connection

    def reset(self, key: str, value: Any = core.ENOVAL, update: bool = True) -> Any:
        """The base class turns any row of its settings into an attribute or a pragma."""
        if key not in _KNOWN:
            return None
        setattr(self, key, value if key in _SETTINGS else 0)
        return getattr(self, key)


class Reader:
    """Queries on an open connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection.execute

    def rows(self, prefix: str = "") -> list[Row]:
        """The rows whose keys start with `prefix`."""
        query = (f"{_ROWS} {_RANGE}", (prefix, f"{prefix}~")) if prefix else (_ROWS, ())
        return [Row(number, key or "", text) for number, key, text in self._sql(*query)]

    def keys(self, prefix: str, limit: int) -> list[str]:
        query = f"SELECT key FROM Cache {_RANGE} LIMIT ?"
        return [key for (key,) in self._sql(query, (prefix, f"{prefix}~", limit))]

    def has_foreign_settings(self) -> bool:
        return self._sql(f"SELECT 1 {_FOREIGN} LIMIT 1", _KNOWN).fetchone() is not None

    def mark(self) -> int:
        """A number that lives and dies with the database."""
        return self._pragma("user_version")

    def used_bytes(self) -> int:
        pages = self._pragma("page_count") - self._pragma("freelist_count")
        return pages * self._pragma("page_size")

    def _pragma(self, name: str) -> int:
        return int(self._sql(f"PRAGMA {name}").fetchone()[0])


class Writer(Reader):
    """Changes within one transaction."""

    def set(self, key: str, text: str) -> None:
        # A REPLACE would not run the trigger with which diskcache counts its rows.
        self._sql("DELETE FROM Cache WHERE key = ? AND raw = 1", (key,))
        self._sql(_INSERT, {"key": key, "text": text, "now": time.time()})

    def delete(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._sql("DELETE FROM Cache WHERE rowid = ?", (row.number,))

    def set_mark(self, mark: int) -> None:
        self._sql(f"PRAGMA user_version = {mark:d}")

    def trim(self) -> None:
        """Drop the rows that were stored first, until the database is within its limit."""
        oldest = "DELETE FROM Cache WHERE rowid IN (SELECT rowid FROM Cache ORDER BY store_time"
        while self.used_bytes() > SIZE_LIMIT and self._sql(f"{oldest} LIMIT 8)").rowcount:
            pass


class Database:
    """The file and its life cycle. Every method may raise; see `is_damage`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / NAME
        self.impatient = False  # After a lock has timed out once, do not wait for it again.

    def identity(self) -> int | None:
        """Which file is there now, if any."""
        try:
            return self.path.stat().st_ino
        except (FileNotFoundError, NotADirectoryError):
            return None

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reader]:
        with self._connect(self.path) as connection:
            yield Reader(connection)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Writer]:
        """All of the block's changes are kept, or none."""
        if self.identity() is None:
            self.rebuild(None)
        with self._connect(self.path) as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(f"DELETE {_FOREIGN}", _KNOWN)
            _Tables(connection)
            writer = Writer(connection)
            yield writer
            writer.trim()
            connection.execute("COMMIT")
        self.impatient = False

    def rebuild(self, damaged: int | None) -> None:
        """Put an empty database in place of the file `damaged`, unless another process has."""
        make_private(self.folder)
        with file_lock(self.folder / LOCK, WAIT_SECONDS) as held:
            if not held:
                raise sqlite3.OperationalError("database is locked")
            present = self.identity()
            if present not in (None, damaged):
                return
            # It appears complete, so a database without tables is always a damaged one.
            draft = self.folder / DRAFT
            draft.write_bytes(b"")
            with self._connect(draft) as connection:
                connection.execute("PRAGMA journal_mode = off")
                connection.execute("BEGIN IMMEDIATE")
                _Tables(connection)
                connection.execute("COMMIT")
            if present is not None:
                os.replace(self.path, self.folder / SET_ASIDE)
            for suffix in SIDE_FILES:
                (self.folder / f"{NAME}{suffix}").unlink(missing_ok=True)
            os.replace(draft, self.path)

    def compact(self) -> None:
        """Give the space of deleted rows back to the disk."""
        with self._connect(self.path) as connection:
            connection.execute("VACUUM")

    @contextlib.contextmanager
    def _connect(self, path: Path) -> Iterator[sqlite3.Connection]:
        # "rw" creates nothing, reads a write-protected file, and can undo a killed writer's work.
        wait = min(WAIT_SECONDS, 0.02) if self.impatient else WAIT_SECONDS
        connection = sqlite3.connect(
            f"{path.absolute().as_uri()}?mode=rw", timeout=wait, uri=True, isolation_level=None
        )
        connection.text_factory = lambda data: data.decode(errors="replace")
        try:
            yield connection
        except sqlite3.OperationalError as error:
            self.impatient = self.impatient or "locked" in str(error)
            raise
        finally:
            connection.close()
