"""Pooling and interpolation. Their results have the channels last."""

from typing import NamedTuple

from autolayout.program.windows import Window

Triple = tuple[int, int, int]


class Pooling(NamedTuple):
    taps: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
    largest: int
    counts_padding: int


class Pool(NamedTuple):
    x: Window  # With five dimensions.
    pooling: Pooling
    sizes: tuple[int, ...]  # Of the result's pixels.


class Bilinear(NamedTuple):
    x: Window  # With four dimensions.
    shape: tuple[int, ...]  # Of the result.
    factors: tuple[float | None, ...]  # Without one, the sizes give an axis its scale.
    aligns_corners: bool
    out: Window | None = None  # Some channels of a dense buffer with its channels last.
