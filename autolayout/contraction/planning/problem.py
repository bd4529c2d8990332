"""A contraction with exact sizes and strides, and no data. A chunk of one is again one."""

import enum
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autolayout.contraction.planning.equation import Equation
from autolayout.program.windows import Window
from autolayout.support.strides import dense_strides, order_of
from autolayout.targets.lookup import target_for
from autolayout.targets.target import Target


class Home(enum.Enum):
    """Where an operand or the result lives, seen from the computing device."""

    LOCAL = "on the computing device"
    MAPPED = "in a mapped file"
    STORED = "in an array of h5py or zarr"
    REMOTE = "on another device"


@dataclass(frozen=True, slots=True)
class Operand:
    """An operand, or the result."""

    labels: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    lazy: bool = False  # A conjugate or negative view: its memory does not hold its values.
    mapped: bool = False
    grain: tuple[int, ...] | None = None  # For a stored array: its chunks' shape, or () for none.
    converted: bool = False  # It counts as stored, but its spec is that of its converted copy.

    @property
    def in_file(self) -> bool:
        return self.mapped or self.grain is not None

    def live_strides(self) -> dict[str, int]:
        """The stride of each label that moves through memory. A diagonal adds its strides."""
        strides: dict[str, int] = {}
        for label, size, stride in zip(self.labels, self.shape, self.strides, strict=True):
            if size > 1 and stride:
                strides[label] = strides.get(label, 0) + stride
        return strides

    def long_labels(self) -> list[str]:
        """The label of each dimension with a size over 1."""
        return [label for label, size in zip(self.labels, self.shape, strict=True) if size > 1]

    def merges(self, groups: Iterable[Sequence[str]], sizes: Mapping[str, int]) -> bool:
        """Whether each group of labels, outermost first, can be viewed as one dimension."""
        strides = self.live_strides()
        return all(
            strides.get(outer, 0) == strides.get(inner, 0) * sizes[inner]
            for group in groups
            for outer, inner in itertools.pairwise(group)
        )

    def compact_shape(self) -> tuple[int, ...]:
        """The shape with expanded dimensions at size 1."""
        return tuple(n if step else 1 for n, step in zip(self.shape, self.strides, strict=True))

    def nbytes(self) -> int:
        return math.prod(self.compact_shape()) * self.dtype.itemsize

    def window(self, slot: int = -1) -> Window:
        return Window(slot, self.dtype, 0, self.shape, self.strides)

    def cut(self, sizes: Mapping[str, int]) -> "Operand":
        """A block of it. A dimension of size 1 broadcasts, so it stays."""
        shape = [min(n, sizes.get(x, n)) for x, n in zip(self.labels, self.shape, strict=True)]
        return replace(self, shape=tuple(shape))

    def packed(self, device: torch.device) -> "Operand":
        """Its copy on `device`: the same stride order and expansions, without gaps."""
        dense = dense_strides(self.compact_shape(), order_of(self.shape, self.strides))
        strides = tuple(new if old else 0 for new, old in zip(dense, self.strides, strict=True))
        return Operand(self.labels, self.shape, strides, self.dtype, device)

    def block(self, tensor: Tensor, starts: Mapping[str, int], sizes: Mapping[str, int]) -> Tensor:
        """The view of `tensor` that starts at `starts` and has at most `sizes`."""
        for dim, label in enumerate(self.labels):
            if label in sizes and self.shape[dim] > 1:
                tensor = tensor.narrow(dim, starts.get(label, 0), sizes[label])
        return tensor


@dataclass(frozen=True, slots=True)
class Problem:
    equation: Equation
    operands: tuple[Operand, ...]
    result: Operand
    sizes: dict[str, int]
    device: torch.device  # Where it is computed.
    # What every operand is converted to first. None leaves mixed dtypes to torch's own rules,
    # and then only torch's einsum may run.
    dtype: torch.dtype | None
    threads: int
    optimize: str | tuple[tuple[int, ...], ...] | None = None  # The caller's path search, or path.

    @property
    def target(self) -> Target:
        return target_for(self.device)

    @property
    def wholes(self) -> tuple[Operand, ...]:
        return *self.operands, self.result

    def keeps(self, labels: Iterable[str]) -> bool:
        """Whether the result has all of these labels, so that a split along them cuts no sum."""
        return set(labels).issubset(self.result.labels)

    def count(self, labels: Iterable[str]) -> int:
        return math.prod([self.sizes[label] for label in labels])

    def home(self, operand: Operand) -> Home:
        if operand.grain is not None:
            return Home.STORED
        if operand.device != self.device:
            return Home.REMOTE
        return Home.MAPPED if operand.mapped else Home.LOCAL

    def is_local(self) -> bool:
        return not any(x.in_file or x.device != self.device for x in self.wholes)

    def streams(self) -> bool:
        """Whether blocks cross a bus to the accelerator that computes."""
        return not self.target.is_host and any(x.device != self.device for x in self.wholes)

    def cut(self, sizes: Mapping[str, int]) -> "Problem":
        """The contraction of blocks of at most `sizes`, where they lie."""
        if not sizes:
            return self
        return replace(
            self,
            operands=tuple(operand.cut(sizes) for operand in self.operands),
            result=self.result.cut(sizes),
            sizes={label: min(n, sizes.get(label, n)) for label, n in self.sizes.items()},
        )

    def live_strides(self) -> list[dict[str, int]]:
        """Each operand without its diagonals, size-1 dimensions and expansions.

        A summed label that is expanded everywhere still counts its terms, so the smallest
        operand that has it keeps it.
        """
        live = [operand.live_strides() for operand in self.operands]
        present = set(self.result.labels).union(*live)
        for label, size in self.sizes.items():
            if size > 1 and label not in present:
                holders = (i for i, x in enumerate(self.operands) if label in x.labels)
                live[min(holders, key=lambda i: self.count(live[i]))][label] = 0
        return live
