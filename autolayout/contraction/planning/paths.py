"""A path: the order of a contraction's pairwise steps."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autolayout.contraction.planning.costs import rates_of
from autolayout.contraction.planning.problem import Problem

# Operands are numbered from 0, and each step's result takes the next number.
Path = tuple[tuple[int, ...], ...]

NETWORK_STEPS = 12  # From here on, tuning spends little on each step.


@dataclass(frozen=True)
class PathStep:
    """The labels of one step of a path."""

    numbers: tuple[int, ...]
    inputs: tuple[frozenset[str], ...]
    output: frozenset[str]


def walk(
    terms: Sequence[Sequence[str] | dict[str, int]], output: str, path: Path
) -> Iterator[PathStep]:
    """The steps of `path`. Each sums the labels that nothing later needs."""
    held = dict(enumerate(map(frozenset, terms)))
    holders = Counter(itertools.chain(output, *held.values()))
    for number, numbers in enumerate(path, len(terms)):
        inputs = tuple([held.pop(i) for i in numbers])
        for label in itertools.chain(*inputs):
            holders[label] -= 1
        held[number] = frozenset([label for term in inputs for label in term if holders[label]])
        for label in held[number]:
            holders[label] += 1
        yield PathStep(numbers, inputs, held[number])


def is_valid(path: Path, operands: int) -> bool:
    """Whether `path` uses every operand and intermediate once, after it exists."""
    used = sorted(number for step in path for number in step)
    in_order = all(step and max(step) < made for made, step in enumerate(path, operands))
    return bool(path) and in_order and used == list(range(operands + len(path) - 1))


def left_to_right(operands: int) -> Path:
    if operands == 1:
        return ((0,),)
    return tuple((0, 1) if i == 1 else (operands + i - 2, i) for i in range(1, operands))


def path_seconds(problem: Problem, path: Path) -> float:
    """What the path would take with ideal layouts."""
    rates, count = rates_of(problem), problem.count
    return sum(
        rates.step_seconds(
            count(frozenset().union(*step.inputs)),
            sum(map(count, step.inputs)) + count(step.output),
        )
        for step in walk(problem.live_strides(), problem.result.labels, path)
    )


def pairwise(steps: Sequence[Sequence[int]], operands: int) -> Path:
    """The same tree with steps of exactly two inputs."""
    numbers = list(range(operands))
    path: list[tuple[int, ...]] = []
    for first, *others in steps:
        made = numbers[first]
        for other in others:
            path.append((made, numbers[other]))
            made = operands + len(path) - 1
        numbers.append(made)
    return tuple(path)
