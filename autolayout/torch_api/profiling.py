"""Torch's profiler: named ranges and recorded allocations. Also the log."""

import contextlib
import gc
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import profiler

from autolayout.torch_api.features import ALLOCATIONS

logger = logging.getLogger("autolayout")

_NOTHING = contextlib.nullcontext()


def named_range(name: str) -> contextlib.AbstractContextManager[object]:
    """A range called `autolayout::<name>` while the profiler records, else nothing."""
    return torch.profiler.record_function(f"autolayout::{name}") if profiler_enabled() else _NOTHING


def profiler_enabled() -> bool:
    """Whether `torch.profiler` is recording."""
    return profiler._is_profiler_enabled


@contextlib.contextmanager
def recording_allocations() -> Iterator[list[int]]:
    """Yield a list that, after the block, holds this thread's allocations and (negative) frees.

    Kernels' own temporaries are included. While a profiler runs, nothing can be recorded.
    """
    sizes: list[int] = []
    autograd: Any = torch.autograd
    if ALLOCATIONS.obstacle() or autograd._profiler_enabled():
        yield sizes
        return
    extras = torch._C._profiler._ExperimentalConfig()
    state = autograd.ProfilerState.CPU
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(state, False, True, False, False, False, extras)
    )
    # Freeing older tensors now would count against the block, and make torch print a warning.
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield sizes
    finally:
        threads = autograd._disable_profiler_legacy()
        if collecting:
            gc.enable()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    events.sort(key=lambda event: event.start_us())
    sizes += [0, *(event.cpu_memory_usage() + event.cuda_memory_usage() for event in events)]
