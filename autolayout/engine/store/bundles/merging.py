"""Reading bundles from files, folders and URLs, and merging into one."""

import contextlib
import functools
import hashlib
import os
import random
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from autolayout.engine.store.bundles import format
from autolayout.engine.store.bundles.format import Bundle, NewerBundleError, Refusal
from autolayout.engine.store.records import Entry
from autolayout.support.files import locations
from autolayout.support.files.folders import node_folder
from autolayout.support.files.json_text import FileError
from autolayout.support.files.locks import file_lock
from autolayout.support.interrupts import own

T = TypeVar("T")

DEFAULT_NAME = "plans.json"

_LOCK_SECONDS = 60.0
_MAX_VANISHED_WRITES = 5
_MAX_ROUNDS = 200
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 1.0


@dataclass(frozen=True)
class Merge:
    """What a bundle holds after a merge, how much of that is new, and the damage it lost."""

    total: int
    added: int
    dropped: list[Refusal]


def read_bundles(location: str, parse: Callable[[bytes, str], T]) -> tuple[list[T], list[Refusal]]:
    """The bundles at a location, and the files there that were passed over.

    A file that is named itself, and is no bundle, raises a `FileError`.
    """
    members = locations.folder_members(location)
    if members == []:
        raise FileError(f"{locations.display_name(location)} is a folder without .json files")
    bundles, refused = [], []
    for member in members or [location]:
        name = locations.display_name(member)
        try:
            bundles.append(parse(locations.read_bytes(member, format.MAX_BYTES), name))
        except FileError as error:
            is_newer = isinstance(error, NewerBundleError)
            if members is None and not is_newer:
                raise
            refused.append(Refusal(name, str(error).removeprefix(name).lstrip(": "), is_newer))
    return bundles, refused


def bundle_location(destination: str) -> str:
    """The file that an export to `destination` writes."""
    # A merge that started from a cached copy would drop the plans added since.
    destination = locations.uncached(destination) if locations.is_url(destination) else destination
    if destination.endswith(("/", os.sep)) or (
        not locations.is_url(destination) and os.path.isdir(destination)
    ):
        return f"{destination.rstrip('/')}/{DEFAULT_NAME}"
    return destination


def existing_bundle(location: str) -> tuple[bytes, Bundle]:
    """What a merge would start from. Anything else at `location` raises, and so is never lost."""
    name, data = locations.display_name(location), _content(location)
    try:
        # An empty file is what `mktemp` leaves.
        return data, format.parse_bundle(data, name) if data.strip() else Bundle(name, [])
    except FileError as error:
        raise type(error)(f"{error}. It was left as it is") from None


def merge_into(location: str, entries: Sequence[Entry], without: Collection[str] = ()) -> Merge:
    """Merge `entries` into a bundle, and take out the keys in `without`.

    If another writer comes first, or overwrites this one, the merge starts again from its bundle.
    """
    written: Merge | None = None
    vanished, pause = 0, _FIRST_PAUSE_SECONDS
    for _ in range(_MAX_ROUNDS):
        before, present = existing_bundle(location)
        after, merge = _merged(present, entries, without)
        if after == before:
            return merge if written is None else replace(written, total=merge.total)
        if locations.replace_bytes(location, after, functools.partial(_holds, location, before)):
            written, now = merge, _content(location)
            if now == after:
                return merge
            vanished += now == before
            if vanished == _MAX_VANISHED_WRITES:
                break
        # The program's own generator is left alone, and may have one seed on all machines.
        time.sleep(random.SystemRandom().uniform(0, pause))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    raise FileError(f"{locations.display_name(location)} does not keep what is written to it")


def _merged(
    present: Bundle, entries: Sequence[Entry], without: Collection[str]
) -> tuple[bytes, Merge]:
    checked = present.check()
    kept = [entry for entry in checked.entries if entry.key not in without]
    best = format.best_entries([*kept, *entries])
    added = {entry.checksum for entry in best.values()} - {entry.checksum for entry in kept}
    damaged = [refusal for refusal in checked.refused if not refusal.is_newer]
    data = format.bundle_bytes(best.values(), checked.newer, present.notes)
    return data, Merge(len(best) + len(checked.newer), len(added), damaged)


def export_lock(location: str) -> contextlib.AbstractContextManager[object]:
    """Make this node's exports to one place take turns, without leaving a file beside it."""
    place = location if locations.is_url(location) else os.path.realpath(location)
    bucket = hashlib.sha256(os.fsencode(place)).hexdigest()[:2]
    try:
        return file_lock(node_folder() / f"export-{bucket}.lock", _LOCK_SECONDS)
    except own(OSError):
        return contextlib.nullcontext()


def _holds(location: str, data: bytes) -> bool:
    return _content(location) == data


def _content(location: str) -> bytes:
    if not locations.is_url(location) and os.path.exists(location) and not os.path.isfile(location):
        raise FileError(f"{locations.display_name(location)} is not a regular file")
    try:
        return locations.read_bytes(location, format.MAX_BYTES)
    except locations.MissingFileError:
        return b""
