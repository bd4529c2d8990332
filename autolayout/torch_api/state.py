"""The switches that tuning flips for a moment, put back if an interrupt has left one flipped."""

import gc
from collections.abc import Callable

import torch

from autolayout.torch_api.private import keeper_of_private_state


def keeper_of_state() -> Callable[[], None]:
    """Note this thread's state, and return the function that restores it."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    autocast = {
        k: torch.is_autocast_enabled(k) for k in filter(torch.amp.is_autocast_available, kinds)
    }
    grad, collecting = torch.is_grad_enabled(), gc.isenabled()
    restore_private = keeper_of_private_state()

    def restore() -> None:
        restore_private()
        torch.set_grad_enabled(grad)
        for kind, enabled in autocast.items():
            torch.set_autocast_enabled(kind, enabled)
        if collecting:
            gc.enable()

    return restore
