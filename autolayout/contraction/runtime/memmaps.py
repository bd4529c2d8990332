"""Tensors whose memory is a NumPy array's, such as a mapped file."""

import mmap
import os
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from autolayout.hardware.allocation import advise
from autolayout.strides import span

_SHARED_MODES = ("r", "r+", "w+")

# Empty until an array is mapped or read-only. So long, signatures need not look at storages.
in_use: set[bool] = set()


@dataclass(frozen=True)
class FileRange:
    """The bytes of a file that a tensor reaches."""

    path: str
    start: int
    end: int

    def overlaps(self, other: "FileRange | None") -> bool:
        if other is None or other.path != self.path:
            return False
        return other.start < self.end and self.start < other.end


def mark_mapped(tensor: Tensor, array: np.ndarray) -> None:
    """Note on the storage, which every view shares, what kind of array it comes from."""
    notes = vars(tensor.untyped_storage())
    notes["autolayout_read_only"] = not array.flags.writeable
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    # A copied or unpickled memmap keeps its class, but lies in ordinary memory.
    if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap):
        # Dropping pages would lose the changes to a copy-on-write map.
        notes["autolayout_mapped"] = owner.mode in _SHARED_MODES
        if owner.filename is not None:
            notes["autolayout_file"] = (owner.filename, owner.ctypes.data - owner.offset)
    if any(notes.values()):
        in_use.add(True)


def is_mapped(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "autolayout_mapped", False)


def is_read_only(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "autolayout_read_only", False)


def file_range(tensor: Tensor) -> FileRange | None:
    """Two maps of one file share memory, though their addresses differ."""
    note = getattr(tensor.untyped_storage(), "autolayout_file", None)
    if note is None:
        return None
    name, origin = note
    start = tensor.data_ptr() - origin
    return FileRange(os.path.realpath(name), start, start + span(tensor) * tensor.element_size())


def read_ahead(block: Tensor) -> None:
    """Have the kernel start reading a block of a mapped file, unless it is mostly gaps."""
    if is_mapped(block) and span(block) <= 2 * block.numel():
        advise(block.data_ptr(), span(block) * block.element_size(), "MADV_WILLNEED")


def release_pages(block: Tensor) -> None:
    """Take a block of a mapped file out of this process. The page cache keeps it, changes too."""
    if is_mapped(block):
        advise(block.data_ptr(), span(block) * block.element_size(), "MADV_DONTNEED")
