"""Lets a forked child use OpenMP although tuning or a kernel has started its threads.

A child inherits GNU OpenMP's record of its threads but not the threads, and waits for them for
ever. So they are ended before each fork; parent and child then start their own.
"""

import ctypes
import functools
import os
import sys
from pathlib import Path

_SOFT_PAUSE = 1


@functools.cache
def guard_forks() -> None:
    """From now on, end OpenMP's idle threads before each fork."""
    if sys.platform == "linux":
        os.register_at_fork(before=_end_threads)


def _end_threads() -> None:
    # Torch's wheels have a copy of their own, under a name that differs between releases.
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    for path in {line[line.index("/") :] for line in lines if "/libgomp" in line}:
        if os.path.exists(path):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            if pause := getattr(library, "omp_pause_resource_all", None):
                pause(_SOFT_PAUSE)
