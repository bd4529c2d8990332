"""Named ranges in `torch.profiler`, and the log."""

import contextlib
import logging

import torch

from autolayout.torch_api.private import profiler_enabled

logger = logging.getLogger("autolayout")

_NOTHING = contextlib.nullcontext()


def named_range(name: str) -> contextlib.AbstractContextManager[object]:
    """A range called `autolayout::<name>` while the profiler records, else nothing."""
    return torch.profiler.record_function(f"autolayout::{name}") if profiler_enabled() else _NOTHING
