"""Whether two windows of one buffer share an element."""

from collections.abc import Sequence

from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window


def is_same(one: Window, other: Window) -> bool:
    """Whether they show the same elements at the same indices."""
    if (one.slot, one.offset, one.shape) != (other.slot, other.offset, other.shape):
        return False
    steps = zip(one.shape, one.strides, other.strides, strict=True)
    return all(size == 1 or first == second for size, first, second in steps)


def may_overlap(one: Window, other: Window) -> bool:
    """It is exact for windows that are shifts of each other, such as two columns of a matrix.

    >>> import torch
    >>> first = Window(0, torch.float32, 0, (4, 2), (5, 1))
    >>> [may_overlap(first, first._replace(offset=x)) for x in (1, 2, 3, 4, 17)]
    [True, False, False, True, False]
    """
    return one.slot == other.slot and bool(_may_meet(one[2:], other[2:]))


_Form = tuple[int, Sequence[int], Sequence[int]]


@one_step
def _may_meet(one: _Form, other: _Form) -> int:
    dims, others = _moving(*one[1:]), _moving(*other[1:])
    (low, high), (other_low, other_high) = _ends(*one), _ends(*other)
    if high < other_low or other_high < low:
        return 0
    spans = [sum(step * most for step, most in dims[:at]) for at in range(len(dims))]
    is_nested = all(span < step for span, (step, _) in zip(spans, dims, strict=True))
    return int(dims != others or not is_nested or _reaches(other_low - low, dims))


def _moving(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    pairs = zip(shape, strides, strict=True)
    return sorted([(abs(step), size - 1) for size, step in pairs if size > 1 and step])


def _ends(offset: int, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    moves = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return offset + sum(min(x, 0) for x in moves), offset + sum(max(x, 0) for x in moves)


def _reaches(distance: int, dims: list[tuple[int, int]]) -> bool:
    """Whether steps of either sign add up to it. Each dimension has its step and its most turns."""
    if not dims:
        return distance == 0
    *inner, (step, most) = dims
    turns = distance // step, distance // step + 1
    return any(abs(x) <= most and _reaches(distance - x * step, inner) for x in turns)
