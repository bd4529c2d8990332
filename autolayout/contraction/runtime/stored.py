"""Arrays of h5py and zarr, which are read and written block by block."""

import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autolayout.strides import dense_strides

_LIBRARIES = ("h5py", "zarr")


def is_stored_array(value: Any) -> bool:
    homes = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    return any(home in _LIBRARIES for home in homes) and hasattr(value, "chunks")


@dataclass(frozen=True, eq=False)
class Stored:
    """A block of such an array. It describes itself as the tensor that `read` gives."""

    array: Any
    dtype: torch.dtype
    starts: tuple[int, ...]
    shape: tuple[int, ...]

    device = torch.device("cpu")
    is_cpu = True
    is_meta = requires_grad = False

    @classmethod
    def of(cls, array: Any) -> "Stored":
        if array.shape is None:
            raise ValueError("einsum: an empty HDF5 dataset has no shape")
        try:
            dtype = torch.from_numpy(np.empty(0, array.dtype.newbyteorder("="))).dtype
        except TypeError:
            raise TypeError(f"einsum: torch has no dtype for an array of {array.dtype}") from None
        return cls(array, dtype, (0,) * len(array.shape), tuple(array.shape))

    def dim(self) -> int:
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        return dense_strides(self.shape, range(self.dim()))

    def narrow(self, dim: int, start: int, size: int) -> "Stored":
        starts, shape = list(self.starts), list(self.shape)
        starts[dim], shape[dim] = starts[dim] + start, size
        return replace(self, starts=tuple(starts), shape=tuple(shape))

    def grain(self) -> tuple[int, ...]:
        """The shape of the parts that its library reads whole; empty if it has none."""
        return tuple(self.array.chunks or ())

    def read(self) -> Tensor:
        block = self.array[self._slices()]
        native = np.require(block, self.array.dtype.newbyteorder("="), ["C", "W", "A"])
        return torch.from_numpy(native).view(self.shape)

    def write(self, block: Tensor) -> None:
        self.array[self._slices()] = block.numpy(force=True)

    def may_overlap(self, other: "Stored") -> bool:
        """Where a store does not say where it lies, an array of the same form may be the same."""
        own, others = _places(self.array), _places(other.array)
        if own and others:
            return not own.isdisjoint(others)
        forms = [(type(x), x.shape, x.chunks, x.dtype) for x in (self.array, other.array)]
        return forms[0] == forms[1]

    def _slices(self) -> tuple[slice, ...]:
        return tuple([slice(at, at + n) for at, n in zip(self.starts, self.shape, strict=True)])


def _places(array: Any) -> set[Hashable]:
    """Two handles on the same data have one in common. Empty if it is not known."""
    if hasattr(array, "id"):
        return {array.id, *_sources(array)}
    root = getattr(array.store, "root", None) or getattr(array.store, "path", None)
    return set() if root is None else {os.path.realpath(os.path.join(root, array.path))}


def _sources(dataset: Any) -> Iterator[tuple[str, str]]:
    """The file and the name of an HDF5 dataset, and of those that a virtual one is made of."""
    file = os.path.realpath(dataset.file.filename)
    if dataset.name is not None:
        yield file, dataset.name
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        beside = os.path.realpath(os.path.join(os.path.dirname(file), source.file_name))
        places = [file] if source.file_name == "." else [beside, os.path.realpath(source.file_name)]
        yield from [(place, "/" + source.dset_name.lstrip("/")) for place in places]
