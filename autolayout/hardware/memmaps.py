"""Tensors whose memory is a NumPy array's, such as a mapped file."""

import mmap
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autolayout.hardware.allocation import advise
from autolayout.support.strides import span

_SHARED_MODES = ("r", "r+", "w+")
_MAPS = "/proc/self/maps"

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


class Mapping(NamedTuple):
    """Addresses that show a file from `offset` on."""

    start: int
    end: int
    inode: int
    offset: int


def shared(array: np.ndarray) -> Tensor:
    """A tensor on the memory of an array that torch can share."""
    tensor = torch.from_numpy(array if array.flags.writeable else np.asarray(_Writable(array)))
    mark_mapped(tensor, array)
    return tensor


def bytes_of(array: np.ndarray) -> Tensor:
    """The memory of any array, from its first byte to its last."""
    moves = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    count = sum(map(abs, moves)) + array.itemsize if array.size else 0
    form = {"shape": (count,), "strides": None, "typestr": "|u1", "descr": [("", "|u1")]}
    tensor = torch.from_numpy(np.asarray(_Writable(array, sum(x for x in moves if x < 0), form)))
    mark_mapped(tensor, array)
    return tensor


class _Writable:
    """A read-only array that does not say so, since torch would warn. Nothing writes to it.

    Filtering the warning is not safe in threads, and makes Python repeat all other warnings.
    """

    def __init__(self, array: np.ndarray, shift: int = 0, form: Any = ()) -> None:
        self.owner = array
        interface = array.__array_interface__ | dict(form)
        self.__array_interface__ = interface | {"data": (interface["data"][0] + shift, False)}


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
    if owner.flags.owndata:
        mark_private(tensor)


def mark_private(tensor: Tensor) -> None:
    vars(tensor.untyped_storage())["autolayout_private"] = True


def is_private(tensor: Tensor) -> bool:
    """Whether its memory surely has no other address, as a mapped file may have."""
    storage = tensor.untyped_storage()
    return storage.resizable() or getattr(storage, "autolayout_private", False)


def mappings(tensor: Tensor) -> list[Mapping]:
    """The files behind a tensor's storage. Raises `OSError` where the system does not tell."""
    storage = tensor.untyped_storage()
    first, last = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    known = vars(storage).setdefault("autolayout_mappings", {})
    if first not in known:
        if os.path.exists(_MAPS) or not hasattr(storage, "autolayout_file"):
            known[first] = [x for x in _all_mappings() if x.start < last and first < x.end]
        else:
            name, origin = storage.autolayout_file
            known[first] = [Mapping(first, last, os.stat(name).st_ino, first - origin)]
    return known[first]


def _all_mappings() -> list[Mapping]:
    with open(_MAPS, "rb") as file:
        lines = [line.split(maxsplit=5)[:5] for line in file]
    return [
        Mapping(int(start, 16), int(end, 16), int(inode), int(offset, 16))
        for addresses, _, offset, _, inode in lines
        if inode != b"0"
        for start, end in [addresses.split(b"-")]
    ]


def is_mapped(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "autolayout_mapped", False)


def is_read_only(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "autolayout_read_only", False)


def file_range(tensor: Tensor) -> FileRange | None:
    """By the file's name, which other machines can compare with theirs."""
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
