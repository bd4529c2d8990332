"""Whether writing to one array may change another, by way of a file.

Each array is traced to the files that hold it. One that cannot be traced may lie anywhere. Files
are known by their inodes, so no link, second path or second handle hides one. The device is left
out, since an overlay reports another for a map than for its file.
"""

import math
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autolayout.contraction.runtime.stored import Converted, Stored
from autolayout.hardware import memmaps
from autolayout.support.interrupts import own
from autolayout.support.strides import span

_TRACED_FROM_BYTES = 1 << 18  # A smaller result is copied sooner than its memory is traced.
_ZARR_FOLDERS = {"LocalStore": "root", "DirectoryStore": "path"}


class _Place(NamedTuple):
    files: frozenset[Hashable] | None = None  # None stands for any file.
    dataset: int | None = None  # The address of the one HDF5 dataset that it is within.
    start: int = 0
    end: float = math.inf

    def meets(self, other: "_Place") -> bool:
        if None not in (self.dataset, other.dataset) and self.dataset != other.dataset:
            return False
        if self.files is None or other.files is None:
            return True
        is_beside = self.end <= other.start or other.end <= self.start
        return not (is_beside or self.files.isdisjoint(other.files))


def may_overlap(out: Tensor | Stored, operands: Sequence[Tensor | Stored]) -> bool:
    """False only if writing to `out` surely changes no operand."""
    written, *read = [x.memory() if isinstance(x, Converted) else x for x in (out, *operands)]
    if isinstance(written, Tensor):
        start, end = _extent(written)
        near = [_extent(x) for x in read if isinstance(x, Tensor) and x.device == written.device]
        if any(first < end and start < last for first, last in near):
            return True
    if _is_private(written) or not (read := [x for x in read if not _is_private(x)]):
        return False
    is_small = isinstance(written, Tensor) and written.nbytes < _TRACED_FROM_BYTES
    if is_small and not memmaps.is_mapped(written):  # type: ignore[arg-type]
        return True
    return any(
        ours.meets(theirs) for ours in _places(written) for x in read for theirs in _places(x)
    )


def _extent(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span(tensor) * tensor.element_size()


def _is_private(x: Tensor | Stored) -> bool:
    return isinstance(x, Tensor) and (not x.is_cpu or memmaps.is_private(x))


def _places(x: Tensor | Stored) -> list[_Place]:
    try:
        if isinstance(x, Tensor):
            return list(_mapped_places(x))
        return [_hdf5_place(x.array) if hasattr(x.array, "id") else _zarr_place(x.array)]
    except own(OSError, ValueError, AttributeError, RuntimeError, NotImplementedError):
        return [_Place()]


def _file(inode: int) -> int:
    return inode & 0xFFFFFFFF  # An overlay may put the number of its layer above these bits.


def _mapped_places(tensor: Tensor) -> Iterator[_Place]:
    first, last = _extent(tensor)
    for start, end, inode, offset in memmaps.mappings(tensor):
        if start < last and first < end:
            reach = max(first, start) - start + offset, min(last, end) - start + offset
            yield _Place(frozenset([_file(inode)]), None, *reach)


def _hdf5_place(dataset: Any) -> _Place:
    """The sources of a virtual or external dataset are names, which only HDF5 can resolve."""
    import h5py

    if dataset.is_virtual or dataset.external:
        return _Place()
    file, info = dataset.file, h5py.h5o.get_info(dataset.id)
    if file.driver == "sec2":
        return _Place(frozenset([_file(os.fstat(file.id.get_vfd_handle()).st_ino)]), info.addr)
    if file.driver == "core":
        return _Place(frozenset([("HDF5 in memory", info.fileno)]), info.addr)
    return _Place(None, info.addr)


def _zarr_place(array: Any) -> _Place:
    kind = type(array.store).__name__
    if kind == "MemoryStore":
        return _Place(frozenset(["zarr in memory"]))
    if kind not in _ZARR_FOLDERS:
        return _Place()
    # Each folder and chunk counts, since any of them may be a link into another array.
    pending, inodes = [os.path.join(getattr(array.store, _ZARR_FOLDERS[kind]), array.path)], set()
    while pending:
        status = os.stat(path := pending.pop())
        if (status.st_dev, status.st_ino) not in inodes and os.path.isdir(path):
            pending += [os.path.join(path, name) for name in os.listdir(path)]
        inodes.add((status.st_dev, status.st_ino))
    return _Place(frozenset([_file(inode) for _, inode in inodes]))
