"""Moves blocks between the host and the computing device while that device computes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autolayout.hardware.memmaps import release_pages

Event = Any

# However large a block is, the host holds no more of it than two pieces of this size.
PIECE_BYTES = 32 << 20


class Transfer:
    """Plain blocking copies, for devices without streams. The base of the others.

    Both tensors of an upload or a download have one shape. That on the device is contiguous.
    """

    def __init__(self, device: torch.device, largest_block: int) -> None:
        self.device = device

    def upload(self, target: Tensor, source: Tensor, after: Event) -> Event:
        """Start filling `target` once `after` has happened. Returns the event of the end."""
        self._copy(target, source)

    def download(self, target: Tensor, source: Tensor, after: Event) -> Event:
        """Likewise. `target` is full once the transfer is drained."""
        self._copy(target, source)

    def mark(self) -> Event:
        """The event that all computing queued so far is done."""

    def compute_waits(self, event: Event) -> None:
        """Hold back the computing that is queued from now on until `event`."""

    def drain(self) -> None:
        """Block until every transfer is done, so that its buffers may be freed."""

    def _copy(self, target: Tensor, source: Tensor) -> None:
        for to, part in zip(pieces(target, PIECE_BYTES), pieces(source, PIECE_BYTES), strict=True):
            to.copy_(part)
            release_pages(part)
            release_pages(to)


def pieces(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most `most` bytes, in row-major order. The cuts follow from the shape alone."""
    if tensor.nbytes <= most or tensor.dim() == 0:
        yield tensor
    elif rows := most * len(tensor) // tensor.nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor.unbind():
            yield from pieces(row, most)
