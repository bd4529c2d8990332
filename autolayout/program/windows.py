"""Windows of buffers, and their views, as torch has them of tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autolayout.support.strides import Order, dense_strides


class Window(NamedTuple):
    """Part of a buffer as a tensor. For a kernel, a stride may be negative."""

    slot: int  # The buffer's number, or -1 for a mere form.
    dtype: torch.dtype
    offset: int  # In elements.
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def elements(self) -> int:
        """How many distinct elements it shows."""
        return math.prod([n for n, stride in zip(self.shape, self.strides, strict=True) if stride])

    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        """Such as `%2+64[8:16 16:1]`, with the size and the stride of each dimension above 1."""
        pairs = zip(self.shape, self.strides, strict=True)
        dims = " ".join(f"{size}:{stride}" for size, stride in pairs if size != 1)
        start = f"%{self.slot}" * (self.slot >= 0) + f"+{self.offset}" * bool(self.offset)
        return f"{start}[{dims}]" if dims else start


class ByWindow:
    """A table whose keys are a window and more. It hashes no sizes, which would fix a symbol."""

    def __init__(self) -> None:
        self._entries: dict[int, list[tuple[tuple[Any, ...], Window]]] = {}

    def get(self, key: tuple[Any, ...], make: Callable[[], Window]) -> Window:
        """The entry of a key that starts with a window. `make` is called if there is none yet."""
        entries = self._entries.setdefault(key[0].slot, [])
        for known, found in entries:
            if known[::-1] == key[::-1]:
                return found
        entries.append((key, made := make()))
        return made


def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Window:
    """The form of a tensor without gaps."""
    return Window(-1, dtype, 0, tuple(shape), dense_strides(shape, order or range(len(shape))))


def viewed(window: Window, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Window:
    return Window(window.slot, window.dtype, window.offset + shift, tuple(shape), tuple(strides))


def permuted(window: Window, dims: Sequence[int]) -> Window:
    return viewed(window, [window.shape[d] for d in dims], [window.strides[d] for d in dims])


def sliced(window: Window, dim: int, start: int, count: int, step: int = 1) -> Window:
    shape, strides = list(window.shape), list(window.strides)
    shape[dim], strides[dim] = count, strides[dim] * step
    return viewed(window, shape, strides, start * window.strides[dim])


def split(window: Window, dim: int, outer: int, inner: int) -> Window:
    """The first `outer * inner` indices of a dimension, as two dimensions."""
    shape, strides = list(window.shape), list(window.strides)
    shape[dim : dim + 1] = outer, inner
    strides.insert(dim, strides[dim] * inner)
    return viewed(window, shape, strides)


def with_ones(window: Window, dim: int, count: int) -> Window:
    """With further dimensions of size 1, from `dim` on."""
    shape, strides = window.shape, window.strides
    return viewed(
        window,
        shape[:dim] + (1,) * count + shape[dim:],
        strides[:dim] + (0,) * count + strides[dim:],
    )


def without_ones(window: Window, dim: int, count: int) -> Window:
    return permuted(window, [*range(dim), *range(dim + count, len(window.shape))])


def is_dense(window: Window, order: Order) -> bool:
    """Whether it has no gaps, and lies in `order`. Dimensions of size 1 have no say."""
    pairs = zip(window.shape, window.strides, dense_strides(window.shape, order), strict=True)
    return all(size == 1 or has == wants for size, has, wants in pairs)


def channels_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def broadcast(window: Window, shape: Sequence[int]) -> Window:
    window = with_ones(window, 0, len(shape) - len(window.shape))
    strides = [step * (size > 1) for size, step in zip(window.shape, window.strides, strict=True)]
    return viewed(window, shape, strides)


def compact(window: Window) -> Window:
    """With size 1 wherever it is expanded."""
    shape = [size if step else 1 for size, step in zip(window.shape, window.strides, strict=True)]
    return viewed(window, shape, window.strides)


def reshaped(window: Window, shape: Sequence[int]) -> Window | None:
    """The same elements in another shape, if that needs no copy."""
    old = [pair for pair in zip(window.shape, window.strides, strict=True) if pair[0] > 1]
    strides, left, step = [], 1, 1  # What remains of the run of dimensions that is being used up.
    for size in reversed(shape):
        if size > 1 and left == 1:
            left, step = old.pop()
        while left % size:
            if old[-1][1] != left * step:
                return None
            left *= old.pop()[0]
        strides.append(step)
        left, step = left // size, step * size
    return viewed(window, shape, strides[::-1])


def merged(windows: Sequence[Window], order: Sequence[int]) -> list[tuple[int, ...]]:
    """For windows of one shape: the size and all strides of each dimension above 1, in `order`.

    Neighbours are joined wherever all the windows allow it.

    >>> x = dense((2, 3, 4), torch.float32)
    >>> merged([x, viewed(x, x.shape, (0, 4, 1))], (0, 1, 2))
    [(2, 12, 0), (12, 1, 1)]
    """
    dims: list[tuple[int, ...]] = []
    for dim in order:
        size, strides = windows[0].shape[dim], tuple([x.strides[dim] for x in windows])
        if size > 1:
            if dims and dims[-1][1:] == tuple([step * size for step in strides]):
                size *= dims.pop()[0]
            dims.append((size, *strides))
    return dims
