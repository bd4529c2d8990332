"""Memory for intermediates. On the CPU one buffer is kept, since fresh pages are slow."""

import torch
from torch import Tensor

from autolayout.contraction.runtime import recycling
from autolayout.hardware.allocation import empty_strided
from autolayout.hardware.memory import can_spare
from autolayout.lazy import lazy

MAX_KEPT_BYTES = 128 << 20
ALIGNMENT = 64


class Workspace(dict[torch.dtype, Tensor]):
    """One buffer, as a flat tensor of whichever dtype is asked for."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes = nbytes + -nbytes % ALIGNMENT
        # A buffer made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self[torch.uint8] = empty_strided((self.nbytes,), (1,), torch.uint8, device)

    @lazy
    def may_stay(self) -> bool:
        return self.nbytes <= MAX_KEPT_BYTES and can_spare(self.nbytes)

    def __missing__(self, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            typed = self[dtype] = self[torch.uint8].view(dtype)
        return typed


# A call takes the buffer out while it runs, so no two threads share it.
_kept: list[Workspace] = []


def borrow(nbytes: int, device: torch.device) -> Workspace:
    """The kept buffer if it is free and large enough, else a new one."""
    try:
        workspace = _kept.pop()
    except IndexError:
        return Workspace(nbytes, device)
    if workspace.nbytes >= nbytes:
        return workspace
    del workspace  # Free it before its successor is allocated.
    return Workspace(nbytes, device)


def give_back(workspace: Workspace) -> None:
    if workspace.may_stay:
        _kept[:] = [workspace]


def keep_only(workspace_bytes: int, result_bytes: int) -> None:
    """Before a call under a limit: give up what is kept beyond that call's own needs."""
    if any(kept.nbytes >= workspace_bytes + ALIGNMENT for kept in _kept[:]):
        _kept.clear()
    recycling.keep_only(result_bytes)


def release() -> None:
    """Give up all memory that is kept between calls."""
    _kept.clear()
    recycling.release()
