"""The switches that tuning flips for a moment, put back if an interrupt has left one flipped."""

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch

from autolayout.torch_api.features import ALLOCATIONS


def keeper_of_state() -> Callable[[], None]:
    """Note this thread's state, and return the function that restores it."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    autocast = {
        k: torch.is_autocast_enabled(k) for k in filter(torch.amp.is_autocast_available, kinds)
    }
    grad, collecting = torch.is_grad_enabled(), gc.isenabled()
    caches_casts = torch.is_autocast_cache_enabled()
    modes, depth = torch.utils._python_dispatch, torch._C._len_torch_dispatch_stack()
    may_record = not (ALLOCATIONS.obstacle() or torch.autograd._profiler_enabled())
    flags = {name: on for name, on in vars(modes).items() if name.startswith("_is_in_")}
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)

    def restore() -> None:
        while torch._C._len_torch_dispatch_stack() > depth:
            modes._pop_mode()
        vars(modes).update(flags)
        if may_record and torch._C._autograd._profiler_type().name == "LEGACY":
            torch.autograd._disable_profiler_legacy()
        dynamo = sys.modules.get("torch._dynamo.eval_frame")
        if getattr(now := getattr(dynamo, "_stance", None), "stance", "") == "force_eager":
            dynamo._stance = stance or type(now)()  # type: ignore[union-attr]
        torch.set_grad_enabled(grad)
        torch.set_autocast_cache_enabled(caches_casts)
        for kind, enabled in autocast.items():
            torch.set_autocast_enabled(kind, enabled)
        if collecting:
            gc.enable()

    return restore


def torch_state_guard() -> Any:
    """Its `check` tells whether the modes and the thread count are as now. It can be pickled."""
    return torch._C._dynamo.guards.GlobalStateGuard()
