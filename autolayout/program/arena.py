"""Places buffers in one block of memory, so that those with separate lifetimes share it."""

from typing import NamedTuple

from autolayout.layers.steps.builder import ALIGNMENT


class Lifetime(NamedTuple):
    first: int  # Steps.
    last: int
    nbytes: int


def plan(lifetimes: dict[int, Lifetime]) -> tuple[dict[int, int], int]:
    """The offset of each buffer, and the size of the whole. Each takes the lowest gap that fits.

    >>> plan({0: Lifetime(0, 1, 640), 1: Lifetime(1, 2, 64), 2: Lifetime(2, 3, 128)})
    ({0: 0, 1: 640, 2: 0}, 704)
    """
    offsets, size = {}, 0
    living: list[tuple[int, int, int]] = []  # Start, end and last step, by address.
    for slot, (first, last, nbytes) in sorted(lifetimes.items(), key=lambda item: item[1].first):
        living = [entry for entry in living if entry[2] >= first]
        start, nbytes = 0, nbytes + -nbytes % ALIGNMENT
        for taken_from, taken_to, _ in living:
            if start + nbytes <= taken_from:
                break
            start = taken_to
        living = sorted([*living, (start, start + nbytes, last)])
        offsets[slot], size = start, max(size, start + nbytes)
    return offsets, size
