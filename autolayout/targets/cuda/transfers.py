"""Moves blocks between the host and a GPU on side streams, through pinned memory."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autolayout.hardware.allocation import copy_into
from autolayout.hardware.memmaps import release_pages
from autolayout.support.lazy import lazy
from autolayout.targets import transfers
from autolayout.targets.transfers import Event, Transfer, pieces

# Pinned memory is sent as it lies if its unbroken stretches are at least this long.
DIRECT_FROM_BYTES = 1 << 20


@dataclass
class _Pinned:
    memory: Tensor
    moved: Event = None  # The end of the last transfer that used it.

    def like(self, piece: Tensor) -> Tensor:
        return self.memory[: piece.nbytes].view(piece.dtype).view(piece.shape)


class CudaTransfer(Transfer):
    """A side stream for each direction. Only contiguous memory of one dtype crosses the bus.

    Pinned memory crosses as it lies. Other memory passes through two pinned buffers in turn: the
    host packs one while the other is on its way. Torch's host allocator hands the same buffers to
    the next call.
    """

    def __init__(self, device: torch.device, largest_block: int) -> None:
        super().__init__(device, largest_block)
        self._cuda = torch.get_device_module(device)
        self._compute = self._cuda.current_stream(device)
        self._up, self._down = self._cuda.Stream(device), self._cuda.Stream(device)
        self._most = min(largest_block, transfers.PIECE_BYTES)

    @lazy
    def _outgoing(self) -> list[_Pinned]:
        return [_Pinned(self.pinned(self._most)) for _ in range(2)]

    @lazy
    def _incoming(self) -> list[_Pinned]:
        return [_Pinned(self.pinned(self._most)) for _ in range(2)]

    def pinned(self, nbytes: int) -> Tensor:
        with self._cuda.device(self.device):  # Else pinning starts a context on the first GPU.
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()

    def upload(self, target: Tensor, source: Tensor, after: Event) -> Event:
        self._before_upload(after)
        if run := self._direct_run(source):
            return self._move(self._up, pieces(target, run), pieces(source, run))
        for to, part in zip(pieces(target, self._most), pieces(source, self._most), strict=True):
            self._outgoing.reverse()
            buffer = self._outgoing[0]
            self._before_packing(buffer)
            packed = buffer.like(part)
            if part.is_cpu:
                copy_into(packed, part)
            else:
                packed.copy_(part)
            release_pages(part)
            buffer.moved = self._move(self._up, [to], [packed])
        return self._outgoing[0].moved

    def download(self, target: Tensor, source: Tensor, after: Event) -> Event:
        self._before_download(after)
        if run := self._direct_run(target):
            return self._move(self._down, pieces(target, run), pieces(source, run))
        under_way: deque[tuple[Tensor, _Pinned]] = deque()
        for to, part in zip(pieces(target, self._most), pieces(source, self._most), strict=True):
            self._incoming.reverse()
            buffer = self._incoming[0]
            buffer.moved = self._move(self._down, [buffer.like(part)], [part])
            under_way.append((to, buffer))
            if len(under_way) == 2:
                self._unpack(*under_way.popleft())
        self._unpack(*under_way.pop())
        return None

    def mark(self) -> Event:
        return self._compute.record_event()

    def compute_waits(self, event: Event) -> None:
        self._compute.wait_event(event)

    def drain(self) -> None:
        self._up.synchronize()
        self._down.synchronize()

    def _direct_run(self, block: Tensor) -> int:
        """The bytes of the stretches in which a block on the host can cross as it lies, or 0."""
        if not block.is_cpu or block.is_conj() or block.is_neg() or not self.is_pinned(block):
            return 0
        run = block
        while not run.is_contiguous():
            run = run[0]
        return run.nbytes if run is block or run.nbytes >= DIRECT_FROM_BYTES else 0

    def _move(self, stream: Any, targets: Iterable[Tensor], sources: Iterable[Tensor]) -> Event:
        # Leaving a stream sets the previous device's, which would start a context there.
        with self._cuda.device(self.device), self._cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return stream.record_event()

    def _unpack(self, target: Tensor, buffer: _Pinned) -> None:
        self._before_unpacking(buffer)
        copy_into(target, buffer.like(target))
        release_pages(target)

    def _before_upload(self, last_reader: Event) -> None:
        self._up.wait_event(last_reader)

    def _before_download(self, last_writer: Event) -> None:
        self._down.wait_event(last_writer)

    def _before_packing(self, buffer: _Pinned) -> None:
        if buffer.moved is not None:
            buffer.moved.synchronize()

    def _before_unpacking(self, buffer: _Pinned) -> None:
        buffer.moved.synchronize()
