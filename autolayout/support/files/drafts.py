"""Replaces a file by renaming a draft, also where writers on several machines compete for it."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from autolayout.support.interrupts import finishing, own, suppress

_ABANDONED_SECONDS = 300.0


def replace(path: Path, data: bytes, is_unchanged: Callable[[], bool] | None = None) -> bool:
    """Replace a file as a whole. With `is_unchanged`, only if that holds until the very end.

    Locks do not reach other machines on every file system, but names do. A writer gives its draft
    a name that claims the file, deletes all other claims, asks `is_unchanged`, and renames its
    claim. Of two writers, the later one finds the other's claim or its new content. So either the
    earlier one's rename fails, or the later one sees the change. Nobody waits, and a writer that
    was killed blocks nobody. Returns whether the file was replaced.
    """
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".autolayout-{hashlib.sha256(os.fsencode(path.name.lower())).hexdigest()[:16]}-"
    draft = path.with_name(f".autolayout-{uuid.uuid4().hex}.tmp")
    claim = path.with_name(f"{prefix}{uuid.uuid4().hex}.tmp")

    def write() -> bool:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(path, draft)
        if is_unchanged is None:
            os.replace(draft, path)
            return True
        os.replace(draft, claim)
        rivals = [x for x in path.parent.glob(f"{prefix}*") if x != claim]
        if not (all(map(_withdraw, rivals)) and is_unchanged()):
            return False
        try:
            os.replace(claim, path)
        except own(FileNotFoundError):
            return False
        return True

    def clean_up() -> None:
        draft.unlink(missing_ok=True)
        claim.unlink(missing_ok=True)

    return finishing(write, clean_up)


def _withdraw(claim: Path) -> bool:
    """Whether another writer's claim is void now. Only its owner may be able to delete it."""
    try:
        try:
            claim.unlink()
        except own(PermissionError):
            return time.time() - claim.stat().st_mtime > _ABANDONED_SECONDS
    except own(FileNotFoundError):
        pass
    return True
