"""Locks between processes. The system releases them when their holder is killed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from autolayout.support.interrupts import own, suppress


@contextlib.contextmanager
def file_lock(path: Path, wait_seconds: float) -> Iterator[bool]:
    """Yield False if another process kept the lock for `wait_seconds`.

    Where no lock can be had at all, as in a read-only folder, the caller goes ahead without.
    """
    # A process that only reads plans takes no lock, and is spared the import.
    import filelock

    lock, go_ahead = filelock.FileLock(path), True
    try:
        try:
            lock.acquire(timeout=wait_seconds, poll_interval=0.01)
        except filelock.Timeout:
            go_ahead = False
        except own(OSError, NotImplementedError, RuntimeError):
            pass
        yield go_ahead
    finally:
        with suppress(OSError, RuntimeError):
            lock.release(force=True)
