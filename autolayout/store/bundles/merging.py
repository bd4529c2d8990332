"""Reading bundles from files, folders and URLs, and merging into one."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from autolayout.files import locations
from autolayout.files.folders import node_folder
from autolayout.files.json_text import FileError
from autolayout.files.locks import file_lock
from autolayout.interrupts import own
from autolayout.store.bundles import format
from autolayout.store.bundles.format import Bundle, NewerBundleError, Refusal
from autolayout.store.records import Entry

T = TypeVar("T")

DEFAULT_NAME = "plans.json"

_LOCK_SECONDS = 60.0
_MAX_ROUNDS = 5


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
    """Merge `entries` into a bundle, and take out the keys in `without`."""
    for _ in range(_MAX_ROUNDS):
        before, present = existing_bundle(location)
        checked = present.check()
        kept = [entry for entry in checked.entries if entry.key not in without]
        best = format.best_entries([*kept, *entries])
        after = format.bundle_bytes(best.values(), checked.newer, present.notes)
        added = {entry.checksum for entry in best.values()} - {entry.checksum for entry in kept}
        damaged = [refusal for refusal in checked.refused if not refusal.is_newer]
        merge = Merge(len(best) + len(checked.newer), len(added), damaged)
        if after == before:
            return merge
        # No lock reaches a writer on another machine: look again, before and after writing.
        if _content(location) == before:
            locations.write_bytes(location, after)
            if _content(location) == after:
                return merge
    raise FileError(f"{locations.display_name(location)} does not keep what is written to it")


@contextlib.contextmanager
def export_lock(location: str) -> Iterator[None]:
    """Make this node's exports to one place take turns, without leaving a file beside it."""
    place = location if locations.is_url(location) else os.path.realpath(location)
    bucket = hashlib.sha256(os.fsencode(place)).hexdigest()[:2]
    try:
        path: Path | None = node_folder() / f"export-{bucket}.lock"
    except own(OSError):
        path = None
    with contextlib.nullcontext() if path is None else file_lock(path, _LOCK_SECONDS):
        yield


def _content(location: str) -> bytes:
    if not locations.is_url(location) and os.path.exists(location) and not os.path.isfile(location):
        raise FileError(f"{locations.display_name(location)} is not a regular file")
    try:
        return locations.read_bytes(location, format.MAX_BYTES)
    except locations.MissingFileError:
        return b""
