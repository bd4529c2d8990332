"""Brings each block of an operand to the computing device, and each block of the result back."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from autolayout.contraction.planning.problem import Home, Operand, Problem
from autolayout.contraction.planning.splitting import run_bytes
from autolayout.contraction.runtime.memmaps import read_ahead, release_pages
from autolayout.contraction.runtime.transfers import Event, Transfer
from autolayout.hardware import devices
from autolayout.profiling import logger, named_range
from autolayout.strides import order_of

_FAULT_AROUND_BYTES = 1 << 16  # Touching a page of a file maps its neighbours too.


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
    if home is Home.MAPPED:
        runs = -(-block.nbytes() // run_bytes(block))
        reach = 1 + sum((n - 1) * s for n, s in zip(block.shape, block.strides, strict=True))
        return min(block.nbytes() + (runs - 1) * _FAULT_AROUND_BYTES, reach * block.dtype.itemsize)
    return block.nbytes() * (1 if block.shape == whole.shape else 2)


def as_computed(problem: Problem, block: Operand) -> Operand:
    """A block as the program of a chunk sees it."""
    return block.packed(problem.device) if problem.home(block) is Home.REMOTE else block


class Local:
    """Blocks that are views of a tensor on the computing device."""

    def __init__(self, whole: Operand, tensor: Tensor) -> None:
        self.whole = whole
        self.tensor = tensor

    def view(self, chunk: Chunk) -> Tensor:
        return self.whole.block(self.tensor, chunk.starts, chunk.sizes)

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


class Mapped(Local):
    """Blocks of a mapped file, used where they lie.

    The kernel reads the next block ahead, and the pages of the last leave this process, so no
    staging copy is needed. They stay in the page cache, changes included.
    """

    def __init__(self, whole: Operand, tensor: Tensor, traffic: Traffic) -> None:
        super().__init__(whole, tensor)
        self._traffic = traffic
        self._requested: tuple[int, ...] | None = None

    def prefetch(self, chunk: Chunk) -> None:
        if (key := self.key(chunk)) != self._requested:
            self._requested = key
            read_ahead(self.view(chunk))

    def done(self, chunk: Chunk, following: Chunk | None) -> None:
        if following is None or self.key(following) != self.key(chunk):
            start, block = devices.clock(), self.view(chunk)
            release_pages(block)
            self._traffic.nbytes += self.whole.cut(chunk.sizes).nbytes()
            self._traffic.seconds += devices.clock() - start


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

    def ends(self, chunk: Chunk, slot: _Slot) -> tuple[Tensor, Tensor]:
        """A block in its slot and at its home: without expansions, and in the order of memory."""
        block = self.whole.cut(chunk.sizes)
        compact = tuple(map(slice, block.compact_shape()))
        order = order_of(block.shape, block.strides)
        near, far = self.in_slot(chunk, slot), self.view(chunk)
        return near[compact].permute(order), far[compact].permute(order)

    def count(self, nbytes: int, start: float) -> None:
        logger.debug("transfer of %d bytes", nbytes)
        self.traffic.nbytes += nbytes
        self.traffic.seconds += devices.clock() - start


class Uploaded(_Staged):
    """An operand that lives elsewhere. `slots[0]` holds the block that was sent last."""

    def prefetch(self, chunk: Chunk) -> None:
        key = self.key(chunk)
        if self.slots[0].key == key:
            return
        self.slots.reverse()
        slot, start = self.slots[0], devices.clock()
        near, far = self.ends(chunk, slot)
        with named_range("transfer"):
            slot.moved = self.transfer.upload(near, far, slot.computed)
        slot.key = key
        self.count(near.nbytes, start)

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
            (chunk, slot), start = self.waiting.popleft(), devices.clock()
            near, far = self.ends(chunk, slot)
            with named_range("transfer"):
                slot.moved = self.transfer.download(far, near, slot.computed)
            self.count(near.nbytes, start)
