"""Whether other processes keep this one's threads waiting for a core, which spoils timings.

Linux counts each thread's time in the run queue. Elsewhere the machine always looks quiet.
"""

import functools
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

from autolayout.support.interrupts import own, suppress
from autolayout.support.lazy import lazy

DISTURBED_FROM = 0.15  # The share of a run's time that its threads spent waiting.

_THREADS = "/proc/self/task"
_MAX_WATCHED = 8
_PROBE_SECONDS = 0.03
_PROBE_HOLDS_SECONDS = 10.0
_CPU_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


class LoadMeter:
    """Watches the calling thread, and those that have computed the most."""

    def __init__(self, on_host: bool = True) -> None:
        self._on_host = on_host  # Work on an accelerator does not wait for cores.

    @lazy
    def _watched(self) -> set[str]:
        # More threads than cores wait for each other, however quiet the machine is.
        if (
            not (self._on_host and os.path.isdir(_THREADS))
            or torch.get_num_threads() > _usable_cores()
        ):
            return set()
        busiest = sorted(os.listdir(_THREADS), key=lambda thread: -_times(thread)[0])
        count = min(torch.get_num_threads(), _MAX_WATCHED)
        return {str(threading.get_native_id()), *busiest[:count]}

    def waiting_share(self, run: Callable[[], object]) -> float:
        """Make a run, and return its threads' time in the run queue as a share of its time."""
        before = self._waited()
        start = time.perf_counter()
        run()
        elapsed = time.perf_counter() - start
        return max(self._waited() - before, 0.0) / max(elapsed, 1e-9)

    def _waited(self) -> float:
        return sum(_times(thread)[1] for thread in self._watched)


def seconds_waited() -> float:
    """This thread's time in the run queue, since it started."""
    return _times(str(threading.get_native_id()))[1]


def is_busy() -> bool:
    """Whether a timing would be disturbed now. Finding out takes 30 ms, and holds for 10 s."""
    return _probe(time.monotonic() // _PROBE_HOLDS_SECONDS)


@functools.lru_cache(maxsize=1)
def _probe(period: float) -> bool:
    values = torch.ones(torch.get_num_threads() << 16, device="cpu")

    def compute() -> None:
        end = time.perf_counter() + _PROBE_SECONDS
        while time.perf_counter() < end:
            values.sum()

    values.sum()
    return LoadMeter().waiting_share(compute) > DISTURBED_FROM


def _times(thread: str) -> tuple[float, float]:
    """A thread's seconds on a core, and in the run queue."""
    try:
        file = os.open(f"{_THREADS}/{thread}/schedstat", os.O_RDONLY)
        try:
            running, waiting, _ = os.read(file, 128).split()
        finally:
            os.close(file)
    except own(OSError, ValueError):  # The thread has ended, or the kernel keeps no count.
        return 0.0, 0.0
    return int(running) / 1e9, int(waiting) / 1e9


def _usable_cores() -> float:
    quota = math.inf
    for names in _CPU_QUOTAS:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            allowed, period = map(int, text.split())
            quota = allowed / period if allowed > 0 else quota
    return min(len(os.sched_getaffinity(0)), quota)
