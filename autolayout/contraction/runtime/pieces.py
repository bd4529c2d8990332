"""Cuts a tensor into pieces that fit a buffer."""

from collections.abc import Iterator

from torch import Tensor


def pieces(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most `most` bytes, in row-major order. The cuts follow from the shape alone."""
    if tensor.nbytes <= most or tensor.dim() == 0:
        yield tensor
    elif rows := most * len(tensor) // tensor.nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor.unbind():
            yield from pieces(row, most)
