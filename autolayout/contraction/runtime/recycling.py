"""Reuses the memory of big host results that nobody holds any more.

The system hands out big blocks as fresh pages, and touching those can take longer than the whole
contraction. The storages are torch's own, so a result is an ordinary, resizable tensor.
"""

import os
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from autolayout.contraction.planning.problem import Operand
from autolayout.hardware.allocation import empty_strided
from autolayout.hardware.memory import can_spare
from autolayout.torch_private import tensors_on_storage

RECYCLED_FROM_BYTES = 1 << 20
MAX_KEPT_BYTES = 256 << 20
_MAX_BLOCKS = 16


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
_kept: list[list[_Block]] = []
_UNHELD = _block_of(torch.empty(1, device="cpu")).holders()


def new_result(result: Operand, recycle: bool) -> Tensor:
    """An uninitialised dense tensor that shares memory with no living one."""
    nbytes = result.nbytes()
    wanted = recycle and result.device.type == "cpu"
    if not (wanted and RECYCLED_FROM_BYTES <= nbytes <= MAX_KEPT_BYTES):
        return empty_strided(result.shape, result.strides, result.dtype, result.device)
    blocks = [block for block in _take() if block.storage.nbytes() == block.nbytes]
    free = next((b for b in blocks[::-1] if b.nbytes == nbytes and b.holders() == _UNHELD), None)
    if free is not None:
        blocks.remove(free)
    if free is not None and free.is_unchanged():
        tensor = torch.empty(0, dtype=result.dtype, device=result.device)
        tensor.set_(free.storage, 0, result.shape, result.strides)
    else:
        while len(blocks) >= _MAX_BLOCKS or sum(b.nbytes for b in blocks) > MAX_KEPT_BYTES - nbytes:
            del blocks[0]
        if not can_spare(nbytes + sum(block.nbytes for block in blocks)):
            blocks.clear()
            return empty_strided(result.shape, result.strides, result.dtype, result.device)
        tensor = empty_strided(result.shape, result.strides, result.dtype, result.device)
    _kept[:] = [[*blocks, _block_of(tensor)]]
    return tensor


def keep_only(nbytes: int) -> None:
    """Give up all blocks but the newest of this size."""
    _kept[:] = [[block for block in _take() if block.nbytes == nbytes][-1:]]


def release() -> None:
    _kept.clear()


def _take() -> list[_Block]:
    try:
        return _kept.pop()
    except IndexError:  # Another thread has it. A fresh block is as good, only slower.
        return []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=release)
