"""Arrays that are read and written block by block: of h5py, of zarr, or in need of converting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autolayout.hardware import memmaps
from autolayout.hardware.allocation import empty_strided
from autolayout.hardware.devices import CPU
from autolayout.support.strides import Order, dense_strides, order_of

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

    device = CPU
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

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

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

    def _slices(self) -> tuple[slice, ...]:
        return tuple([slice(at, at + n) for at, n in zip(self.starts, self.shape, strict=True)])


@dataclass(frozen=True, eq=False)
class Converted(Stored):
    """An array or a tensor in another dtype or form than it has, which is never made as a whole."""

    order: Order  # That of its blocks.
    cast: Any  # NumPy's dtype of its values. Unsigned ones are then viewed as signed.

    @classmethod
    def of_array(cls, array: np.ndarray, cast: Any, viewed: Any, order: Order) -> "Converted":
        dtype = torch.from_numpy(np.empty(0, viewed)).dtype
        return cls(array, dtype, (0,) * array.ndim, array.shape, order, cast)

    @classmethod
    def of_tensor(cls, tensor: Tensor, dtype: torch.dtype) -> "Converted":
        order = order_of(tensor.shape, tensor.stride())
        return cls(tensor, dtype, (0,) * tensor.dim(), tuple(tensor.shape), order, None)

    def stride(self) -> tuple[int, ...]:
        return dense_strides(self.shape, self.order)

    def grain(self) -> tuple[int, ...]:
        return ()

    def memory(self) -> Tensor:
        """A tensor that reaches all the memory of the original."""
        return self.array if self.cast is None else memmaps.bytes_of(self.array)

    def read(self) -> Tensor:
        block = empty_strided(self.shape, self.stride(), self.dtype, self.device)
        if self.cast is None:
            block.copy_(self.array[self._slices()])
        else:
            np.copyto(block.numpy().view(self.cast), self.array[self._slices()], "unsafe")
        self._release_pages()
        return block

    def write(self, block: Tensor) -> None:
        values = block.numpy(force=True).view(self.cast)
        np.copyto(self.array[(*self._slices(), ...)], values, "unsafe")
        self._release_pages()

    def _release_pages(self) -> None:
        if self.cast is None or isinstance(self.array, np.memmap):
            memmaps.release_pages(self.memory())


def slabs(arrays: Sequence[Any], nbytes: int) -> Iterator[Sequence[Any]]:
    """Matching parts of tensors or stored arrays of one shape, which are whole chunks of the first.

    A part has at most `nbytes`, unless a single chunk has more.
    """
    first = arrays[0]
    grain = (isinstance(first, Stored) and first.grain()) or (1,) * first.dim()
    order, pending = order_of(first.shape, first.stride()), [arrays]
    while pending:
        parts = pending.pop()
        shape = parts[0].shape
        dim = next((dim for dim in order if shape[dim] > grain[dim]), None)
        if dim is None or parts[0].nbytes <= nbytes:
            yield parts
            continue
        half = -(-shape[dim] // (2 * grain[dim])) * grain[dim]
        for start, size in ((half, shape[dim] - half), (0, half)):
            pending.append([part.narrow(dim, start, size) for part in parts])
