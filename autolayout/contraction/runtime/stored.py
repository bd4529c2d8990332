"""Arrays of h5py and zarr, which are read and written block by block."""

import os
from collections.abc import Hashable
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

    def place(self) -> Hashable:
        """Equal for two handles on the same data."""
        if hasattr(self.array, "id"):
            return self.array.id
        store = self.array.store
        root = getattr(store, "root", None) or getattr(store, "path", None)
        if root is None:
            return id(store), self.array.path
        return os.path.realpath(os.path.join(root, self.array.path))

    def _slices(self) -> tuple[slice, ...]:
        return tuple([slice(at, at + n) for at, n in zip(self.starts, self.shape, strict=True)])
