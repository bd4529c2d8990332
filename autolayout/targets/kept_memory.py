"""Host memory that is kept between calls: one arena, and results that nobody holds any more.

The system hands out big blocks as fresh pages, and touching those can take longer than the whole
contraction. The storages are torch's own, so a result is an ordinary, resizable tensor.
"""

import os
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from autolayout.hardware.allocation import empty_strided
from autolayout.hardware.memory import can_spare
from autolayout.program.arena import ALIGNMENT
from autolayout.program.windows import Window
from autolayout.support.lazy import lazy
from autolayout.torch_api.tensors import tensors_on_storage

MAX_ARENA_BYTES = 128 << 20
RECYCLED_FROM_BYTES = 1 << 20
MAX_RECYCLED_BYTES = 256 << 20
_MAX_BLOCKS = 48


class ArenaMemory(dict[torch.dtype, Tensor]):
    """One buffer, as a flat tensor of whichever dtype is asked for."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes = nbytes + -nbytes % ALIGNMENT
        # A buffer made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self[torch.uint8] = empty_strided((self.nbytes,), (1,), torch.uint8, device)

    @lazy
    def address(self) -> int:
        return self[torch.uint8].data_ptr()

    @lazy
    def may_stay(self) -> bool:
        return self.nbytes <= MAX_ARENA_BYTES and can_spare(self.nbytes)

    def __missing__(self, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            typed = self[dtype] = self[torch.uint8].view(dtype)
        return typed


# A call takes the buffer out while it runs, so no two threads share it.
_kept: list[ArenaMemory] = []


def borrow(nbytes: int, device: torch.device) -> ArenaMemory:
    """The kept buffer if it is free and large enough, else a new one."""
    try:
        arena = _kept.pop()
    except IndexError:
        return ArenaMemory(nbytes, device)
    if arena.nbytes >= nbytes:
        return arena
    del arena  # Free it before its successor is allocated.
    return ArenaMemory(nbytes, device)


def give_back(arena: ArenaMemory) -> None:
    if arena.may_stay:
        _kept[:] = [arena]


@dataclass(frozen=True, eq=False, slots=True)
class _Block:
    storage: torch.UntypedStorage
    address: int
    nbytes: int

    def holders(self) -> tuple[int, int]:
        return tensors_on_storage(self.storage), sys.getrefcount(self.storage)

    def is_unchanged(self) -> bool:
        """Sharing a storage with another process or resizing it moves it; NumPy pins its size."""
        storage = self.storage
        return (
            storage.data_ptr() == self.address and storage.resizable() and not storage.is_shared()
        )


def _block_of(tensor: Tensor) -> _Block:
    storage = tensor.untyped_storage()
    return _Block(storage, storage.data_ptr(), storage.nbytes())


# One list of blocks, the oldest first. A call takes it out while it works on it, so there is no
# lock for an interrupt to leave held: a list that is not put back only gives up its blocks.
_blocks: list[list[_Block]] = []
_UNHELD = _block_of(torch.empty(1, device="cpu")).holders()


def new_result(result: Window, device: torch.device, recycle: bool) -> Tensor:
    """An uninitialised dense tensor that shares memory with no living one."""
    nbytes = result.nbytes()
    if not (
        recycle and device.type == "cpu" and RECYCLED_FROM_BYTES <= nbytes <= MAX_RECYCLED_BYTES
    ):
        return empty_strided(result.shape, result.strides, result.dtype, device)
    blocks = [block for block in _take() if block.storage.nbytes() == block.nbytes]
    free = next((b for b in blocks[::-1] if b.nbytes == nbytes and b.holders() == _UNHELD), None)
    if free is not None:
        blocks.remove(free)
    if free is not None and free.is_unchanged():
        tensor = torch.empty(0, dtype=result.dtype, device=device)
        tensor.set_(free.storage, 0, result.shape, result.strides)
    else:
        while (
            len(blocks) >= _MAX_BLOCKS
            or sum(b.nbytes for b in blocks) > MAX_RECYCLED_BYTES - nbytes
        ):
            del blocks[0]
        if not can_spare(nbytes + sum(block.nbytes for block in blocks)):
            blocks.clear()
            return empty_strided(result.shape, result.strides, result.dtype, device)
        tensor = empty_strided(result.shape, result.strides, result.dtype, device)
    _blocks[:] = [[*blocks, _block_of(tensor)]]
    return tensor


def keep_only(arena_bytes: int, result_bytes: int) -> None:
    """Before a call under a limit: give up what is kept beyond that call's own needs."""
    if any(kept.nbytes >= arena_bytes + ALIGNMENT for kept in _kept[:]):
        _kept.clear()
    _blocks[:] = [[block for block in _take() if block.nbytes == result_bytes][-1:]]


def release() -> None:
    """Give up all memory that is kept between calls."""
    _kept.clear()
    _blocks.clear()


def _take() -> list[_Block]:
    try:
        return _blocks.pop()
    except IndexError:  # Another thread has it. A fresh block is as good, only slower.
        return []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blocks.clear)
