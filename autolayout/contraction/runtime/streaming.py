"""Brings each block of an operand to the computing device, and each block of the result back."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction.planning.problem import Home, Operand, Problem
from autolayout.contraction.planning.splitting import touched_bytes
from autolayout.contraction.runtime.stored import Stored
from autolayout.hardware import devices
from autolayout.hardware.allocation import empty_strided
from autolayout.hardware.memmaps import read_ahead, release_pages
from autolayout.support.strides import order_of
from autolayout.targets.transfers import Event, Transfer
from autolayout.torch_api.profiling import logger, named_range

_SLAB_BYTES = 1 << 18


@dataclass(frozen=True)
class Chunk:
    """Where a chunk starts, and its size, along each split label."""

    starts: dict[str, int]
    sizes: dict[str, int]


@dataclass
class Traffic:
    """What one call moved, and the host's time in packing blocks and waiting for them."""

    nbytes: int = 0
    seconds: float = 0.0


def staging_bytes(problem: Problem, whole: Operand, split: Mapping[str, int]) -> int:
    """What the blocks of an operand or of the result occupy on the computing device."""
    block, home = whole.cut(split), problem.home(whole)
    if home is Home.LOCAL:
        return 0
    if home is Home.STORED:  # Its library has buffers of its own.
        return 2 * block.nbytes() + math.prod(block.grain or [0]) * block.dtype.itemsize
    if home is Home.MAPPED:
        return min(touched_bytes(block), _most_touched(block))
    return block.nbytes() * (1 if block.shape == whole.shape else 2)


def _most_touched(block: Operand) -> int:
    """A mapped block whose pages hold more than this is copied, a slab at a time."""
    return block.nbytes() + max(block.nbytes() // 4, _SLAB_BYTES)


def as_computed(problem: Problem, block: Operand) -> Operand:
    """A block as the program of a chunk sees it."""
    home = problem.home(block)
    stays = home is Home.LOCAL or (
        home is Home.MAPPED and touched_bytes(block) <= _most_touched(block)
    )
    return block if stays else block.packed(problem.device)


class Local:
    """Blocks that are views of a tensor on the computing device."""

    def __init__(self, whole: Operand, tensor: Tensor) -> None:
        self.whole = whole
        self.tensor = tensor

    def view(self, chunk: Chunk) -> Tensor:
        return self.whole.block(self.tensor, chunk.starts, chunk.sizes)

    def stays_whole(self, split: Mapping[str, int]) -> bool:
        return type(self) is Local and split.keys().isdisjoint(self.whole.labels)

    def key(self, chunk: Chunk) -> tuple[int, ...]:
        """The same for chunks that use the same block."""
        labels = zip(self.whole.labels, self.whole.compact_shape(), strict=True)
        return tuple(chunk.starts.get(label, 0) for label, size in labels if size > 1)

    def prefetch(self, chunk: Chunk) -> None:
        """Start bringing the block of a chunk that comes next."""

    def take(self, chunk: Chunk) -> Tensor:
        """The block, for the computing that is about to be queued."""
        return self.view(chunk)

    def done(self, chunk: Chunk, following: Chunk | None) -> None:
        """All computing on the block has been queued."""

    def collect(self, but: Chunk | None = None) -> None:
        """Send home the blocks of the result that are done, except that of the chunk `but`."""


class InFile(Local):
    """Blocks of a mapped file or of a stored array.

    A mapped block is used where it lies, if it can be. The kernel reads the next one ahead, and the
    pages of the last leave this process. They stay in the page cache, changes included.
    """

    def __init__(self, problem: Problem, whole: Operand, tensor: Any, traffic: Traffic) -> None:
        super().__init__(whole, tensor)
        self._problem, self._traffic = problem, traffic
        self._is_result = whole is problem.result
        self._requested: tuple[int, ...] | None = None
        self._copy: Tensor | None = None
        self._memory: Tensor | None = None  # Of the largest copy so far.

    def prefetch(self, chunk: Chunk) -> None:
        if self.whole.mapped and (key := self.key(chunk)) != self._requested:
            self._requested = key
            read_ahead(self.view(chunk))

    def take(self, chunk: Chunk) -> Tensor:
        view, block, start = self.view(chunk), self.whole.cut(chunk.sizes), devices.clock()
        if (local := as_computed(self._problem, block)) is block:
            self._memory = None
            return view
        if self._copy is None and isinstance(view, Stored) and not self._is_result:
            self._copy = view.read().to(local.device).as_strided(local.shape, local.strides)
        elif self._copy is None:
            if self._memory is None or self._memory.nbytes < local.nbytes():
                size = local.nbytes() // local.dtype.itemsize
                self._memory = empty_strided((size,), (1,), local.dtype, local.device)
            self._copy = self._memory.as_strided(local.shape, local.strides)
            for near, far in () if self._is_result else _slabs(block, self._copy, view):
                near.copy_(far)
        self._traffic.seconds += devices.clock() - start
        return self._copy

    def done(self, chunk: Chunk, following: Chunk | None) -> None:
        if following is None or self.key(following) != self.key(chunk):
            start, view, block = devices.clock(), self.view(chunk), self.whole.cut(chunk.sizes)
            if self._copy is None:
                release_pages(view)
            elif self._is_result and isinstance(view, Stored):
                view.write(self._copy)
            elif self._is_result:
                for near, far in _slabs(block, self._copy, view):
                    far.copy_(near)
            self._copy = None
            self._traffic.nbytes += block.nbytes()
            self._traffic.seconds += devices.clock() - start


def _slabs(block: Operand, near: Tensor, far: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching parts of a copy and of a mapped block. Each one's pages leave after its turn."""
    compact = tuple(map(slice, block.compact_shape()))
    pending, most = [(near[compact], far[compact])], _most_touched(block) - block.nbytes()
    while pending:
        near, far = pending.pop()
        if touched_bytes(replace(block, shape=tuple(far.shape))) <= most:
            yield near, far
            release_pages(far)
        else:
            dim = max((d for d in range(far.dim()) if far.size(d) > 1), key=far.stride)
            pending += reversed(list(zip(near.chunk(2, dim), far.chunk(2, dim), strict=True)))


@dataclass
class _Slot:
    memory: Tensor
    computed: Event  # The end of the last computing that used it.
    moved: Event = None  # The end of its last transfer.
    key: tuple[int, ...] | None = None


class _Staged(Local):
    """Blocks that pass through two slots in turn, or through one if there is only one block."""

    def __init__(
        self,
        whole: Operand,
        tensor: Tensor,
        split: Mapping[str, int],
        transfer: Transfer,
        traffic: Traffic,
    ) -> None:
        super().__init__(whole, tensor)
        self.transfer = transfer
        self.traffic = traffic
        self.waiting: deque[tuple[Chunk, _Slot]] = deque()  # Computed, and not yet downloaded.
        block = whole.cut(split)
        elements = block.nbytes() // whole.dtype.itemsize
        self.slots = []
        for _ in range(1 if block.shape == whole.shape else 2):
            memory = torch.empty(elements, dtype=whole.dtype, device=transfer.device)
            # The allocator may hand out memory that queued work still uses.
            self.slots.append(_Slot(memory, transfer.mark()))

    def in_slot(self, chunk: Chunk, slot: _Slot) -> Tensor:
        layout = self.whole.cut(chunk.sizes).packed(self.transfer.device)
        return slot.memory.as_strided(layout.shape, layout.strides)

    def move(self, chunk: Chunk, slot: _Slot, is_upload: bool) -> None:
        """Queue a block's transfer: without expansions, and in the order of memory."""
        start, block = devices.clock(), self.whole.cut(chunk.sizes)
        compact = tuple(map(slice, block.compact_shape()))
        order = order_of(block.shape, block.strides)
        near = self.in_slot(chunk, slot)[compact].permute(order)
        far = self.view(chunk)[compact].permute(order)
        with named_range("transfer"):
            if is_upload:
                slot.moved = self.transfer.upload(near, far, slot.computed)
            else:
                slot.moved = self.transfer.download(far, near, slot.computed)
        logger.debug("transfer of %d bytes", near.nbytes)
        self.traffic.nbytes += near.nbytes
        self.traffic.seconds += devices.clock() - start


class Uploaded(_Staged):
    """An operand that lives elsewhere. `slots[0]` holds the block that was sent last."""

    def prefetch(self, chunk: Chunk) -> None:
        if self.slots[0].key != (key := self.key(chunk)):
            self.slots.reverse()
            self.move(chunk, self.slots[0], is_upload=True)
            self.slots[0].key = key

    def take(self, chunk: Chunk) -> Tensor:
        self.transfer.compute_waits(self.slots[0].moved)
        return self.in_slot(chunk, self.slots[0])

    def done(self, chunk: Chunk, following: Chunk | None) -> None:
        self.slots[0].computed = self.transfer.mark()


class Downloaded(_Staged):
    """A result that lives elsewhere. `slots[0]` holds the block that is being computed."""

    def take(self, chunk: Chunk) -> Tensor:
        self.slots.reverse()
        if self.slots[0].moved is not None:
            self.transfer.compute_waits(self.slots[0].moved)
        return self.in_slot(chunk, self.slots[0])

    def done(self, chunk: Chunk, following: Chunk | None) -> None:
        self.slots[0].computed = self.transfer.mark()
        self.waiting.append((chunk, self.slots[0]))

    def collect(self, but: Chunk | None = None) -> None:
        while self.waiting and self.waiting[0][0] is not but:
            self.move(*self.waiting.popleft(), is_upload=False)
