"""Keeps a node's database in step with the bundle in a cache folder on a network file system."""

import os
import time
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

from autolayout.engine.store.bundles import merging
from autolayout.engine.store.bundles.format import (
    MAX_BYTES,
    Bundle,
    NewerBundleError,
    best_entries,
    describe_refusals,
    parse_bundle,
)
from autolayout.engine.store.local.plans import LocalPlans
from autolayout.engine.store.records import Entry
from autolayout.errors import printable, warn_once
from autolayout.support.files.folders import make_private
from autolayout.support.files.json_text import FileError
from autolayout.support.files.locations import MissingFileError, read_bytes
from autolayout.support.files.locks import file_lock
from autolayout.support.interrupts import own

SET_ASIDE_SUFFIX = ".damaged"
LOCK_SUFFIX = ".lock"

_LOCK_SECONDS = 10.0
# A sync reads or writes the whole bundle; resting between them bounds their share of the time.
_REST_FACTOR = 20
_CHEAP_SECONDS = 0.1


class SharedBundle:
    """The bundle that all nodes share."""

    def __init__(self, path: Path, local: LocalPlans) -> None:
        self.path = path
        self.unsent: dict[str, Entry] = {}
        self._local = local
        self._pulled: int | None = None
        self._next_pull = self._next_push = 0.0

    def pull(self, repair: bool) -> None:
        """Take in what other nodes have added, if the file has changed."""
        start = time.monotonic()
        if start < self._next_pull:
            return
        try:
            mark = self._mark()
            if mark is None or mark == self._local.read(lambda reader: reader.mark(), True):
                return
            if mark == self._pulled and self._local.unsaved:
                return
            self._pulled = mark
            checked = self._read(repair).check()
        except own(OSError, FileError) as error:
            self._next_pull = start + _LOCK_SECONDS
            self._warn(f"{printable(error)}; only this node's plans are used")
            return
        self._local.merge(checked.entries, mark)
        self._next_pull = _rested(start)
        if checked.refused:
            self._warn(describe_refusals(checked.refused))

    def push(self, entries: Iterable[Entry] = (), *, now: bool = False) -> None:
        """Send plans to the other nodes: at once while that is cheap, else later or at exit."""
        self.unsent = best_entries([*self.unsent.copy().values(), *entries])
        start = time.monotonic()
        if not self.unsent or (start < self._next_push and not now):
            return
        batch = self.unsent.copy()
        try:
            self.update(list(batch.values()))
        except own(OSError, FileError) as error:
            self._warn(f"{printable(error)}; new plans stay on this node")
        else:
            self.unsent = {k: e for k, e in self.unsent.copy().items() if batch.get(k) is not e}
        self._next_push = _rested(start)

    def update(self, entries: list[Entry], without: Collection[str] = ()) -> None:
        """Merge into the bundle, under a lock that all nodes see."""
        make_private(self.path.parent)
        with file_lock(Path(f"{self.path}{LOCK_SUFFIX}"), _LOCK_SECONDS) as held:
            if not held:
                raise OSError("another process keeps it locked")
            self._read(repair=True)
            merging.merge_into(str(self.path), entries, without)

    def _read(self, repair: bool) -> Bundle:
        name = printable(self.path)
        # A file that cannot be read raises: a stale handle is no reason to give it up.
        try:
            data = read_bytes(self.path, MAX_BYTES)
        except MissingFileError:
            return Bundle(name, [])
        try:
            return parse_bundle(data, name)
        except FileError as error:
            if not repair or isinstance(error, NewerBundleError):
                raise
            cause = str(error)
        os.replace(self.path, f"{self.path}{SET_ASIDE_SUFFIX}")
        rescued = self._local.entries(repair=True)
        merging.merge_into(str(self.path), rescued)
        self._warn(f"{cause}. It was set aside, and rebuilt from this node's plans")
        return Bundle(name, [])

    def _mark(self) -> int | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return zlib.crc32(f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode()) >> 1

    def _warn(self, text: str) -> None:
        warn_once(("shared", self.path), f"the bundle that the nodes share is faulty: {text}")


def _rested(start: float) -> float:
    end = time.monotonic()
    return end + (end - start) * _REST_FACTOR if end - start > _CHEAP_SECONDS else 0.0
