"""The switches that tuning flips for a moment, put back if an interrupt has left one flipped."""

import gc
import sys
from collections.abc import Callable

import torch
from torch.utils import _python_dispatch


def keeper_of_state() -> Callable[[], None]:
    """Note this thread's state, and return the function that restores it."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    autocast = {
        k: torch.is_autocast_enabled(k) for k in filter(torch.amp.is_autocast_available, kinds)
    }
    grad, collecting = torch.is_grad_enabled(), gc.isenabled()
    depth, profiling = torch._C._len_torch_dispatch_stack(), torch.autograd._profiler_enabled()
    flags = {name: on for name, on in vars(_python_dispatch).items() if name.startswith("_is_in_")}
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)

    def restore() -> None:
        while torch._C._len_torch_dispatch_stack() > depth:
            _python_dispatch._pop_mode()
        vars(_python_dispatch).update(flags)
        if not profiling and torch._C._autograd._profiler_type().name == "LEGACY":
            torch.autograd._disable_profiler_legacy()
        dynamo = sys.modules.get("torch._dynamo.eval_frame")
        if getattr(getattr(dynamo, "_stance", stance), "stance", "") == "force_eager":
            dynamo._stance = stance or dynamo.DynamoStance()  # type: ignore[union-attr]
        torch.set_grad_enabled(grad)
        for kind, enabled in autocast.items():
            torch.set_autocast_enabled(kind, enabled)
        if collecting:
            gc.enable()

    return restore
