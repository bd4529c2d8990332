"""Places buffers in one block of memory, so that those with separate lifetimes share it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autolayout.program.symbolic import largest, untraced

ALIGNMENT = 64  # Of each buffer, in bytes.


class Lifetime(NamedTuple):
    slot: int
    first: int  # Operations.
    last: int
    nbytes: int


class Arena(NamedTuple):
    starts: dict[int, int]  # By slot, in bytes.
    nbytes: int


def plan(lifetimes: Iterable[Lifetime], margin: int = 0) -> Arena:
    """Each buffer, in the order of their first uses, takes the lowest gap that fits.

    >>> plan([Lifetime(0, 0, 1, 640), Lifetime(1, 1, 2, 64), Lifetime(2, 2, 3, 128)])
    Arena(starts={0: 0, 1: 640, 2: 0}, nbytes=704)
    """
    starts, size = {}, 0
    living: list[tuple[int, int, int]] = []  # Start, end and last operation, by address.
    for slot, first, last, nbytes in lifetimes:
        living = [entry for entry in living if entry[2] >= first]
        start, at, nbytes = 0, 0, nbytes + -nbytes % ALIGNMENT
        while at < len(living) and start + nbytes > living[at][0]:
            start, at = living[at][1], at + 1
        living.insert(at, (start, start + nbytes, last))
        starts[slot], size = start, max(size, start + nbytes + margin)
    return Arena(starts, size)


def stacked(lifetimes: Sequence[Lifetime], margin: int = 0) -> Arena:
    """A plan for sizes that are symbols, which holds for any of their values.

    Buffers keep the order in memory that `plan` gives them for the present values. Each starts
    where the last of those ends that lie below it at some time.
    """
    present = plan(untraced(lifetimes)).starts
    starts, ends = {}, list[tuple[Lifetime, int]]()
    for each in sorted(lifetimes, key=lambda x: present[x.slot]):
        below = [end for x, end in ends if x.first <= each.last and each.first <= x.last]
        start = starts[each.slot] = largest(below or [0])
        ends.append((each, start + (each.nbytes + -each.nbytes % ALIGNMENT)))
    return Arena(starts, largest([end for _, end in ends]) + margin if ends else 0)
