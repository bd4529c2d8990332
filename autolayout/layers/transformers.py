"""Attention, normalisation, embeddings and the rows of a cache."""

import enum
from typing import NamedTuple

import torch

from autolayout.program.windows import Window


class Masking(enum.IntEnum):
    AS_IN_SDPA = 0  # The mask is added, and a row without any score gives zeros.
    ADDED = 1
    FILLED = 2  # The mask replaces the scores where it is not zero.
    ADDED_IN_HALF = 3  # As in float16, where a huge mask swallows the score.


class Attention(NamedTuple):
    """Of batch, heads, rows and depth. The result has its heads side by side in memory."""

    q: Window
    k: Window
    v: Window
    mask: Window | None = None  # Of floats.
    scale: float | None = None
    is_causal: bool = False
    masking: Masking = Masking.AS_IN_SDPA


class Norm(NamedTuple):
    """Layer norm or, if it does not centre, RMS norm."""

    x: Window
    weight: Window | None
    bias: Window | None
    columns: int  # The elements of the last dimensions, which are normalised together.
    eps: float
    centres: bool
    dtype: torch.dtype = torch.float32  # The plain call's. Beyond its range, a value is infinite.


class GroupNorm(NamedTuple):
    x: Window
    weight: Window | None
    bias: Window | None
    groups: int
    eps: float


class Softmax(NamedTuple):
    """Over the last dimension."""

    x: Window
    takes_logarithm: bool


class Lookup(NamedTuple):
    """The rows of an embedding. It declines an index that is out of range."""

    table: Window
    indices: Window  # In int64.


class Scatter(NamedTuple):
    """`target.index_copy_(dim, indices, value)`. It declines an index that is out of range."""

    target: Window
    dim: int
    value: Window
    indices: Window


class Rotary(NamedTuple):
    """x * cos + cat([-second half of x, first half]) * sin, along the last of four dimensions."""

    x: Window
    cos: Window  # Both have the shape of x.
    sin: Window
    dtype: torch.dtype  # The plain call's.
