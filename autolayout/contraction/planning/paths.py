"""The order of pairwise steps: searched by cotengrust, then annealed under our cost model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cotengrust

from autolayout.contraction.planning.annealing import anneal
from autolayout.contraction.planning.costs import rates_of
from autolayout.contraction.planning.problem import Problem

# Operands are numbered from 0, and each step's result takes the next number.
Path = tuple[tuple[int, ...], ...]

# The searches are bounded by counts and not by the clock, so that they are repeatable.
_EXHAUSTIVE_UP_TO = 9
_GREEDY_TRIALS = 32
_MAX_MOVES = 12_000
_SECONDS_PER_MOVE = 5e-6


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
    for number, numbers in enumerate(path, len(terms)):
        inputs = tuple([held.pop(i) for i in numbers])
        present = frozenset().union(*inputs)
        held[number] = present.intersection(frozenset(output).union(*held.values()))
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


def good_paths(problem: Problem, known: Path) -> list[Path]:
    """Distinct paths, `known` among them, the most promising first."""
    count = len(problem.operands)
    if count < 3:
        return [left_to_right(count)]
    live = problem.live_strides()
    output = [label for label in problem.result.labels if any(label in term for term in live)]
    # A label that only one operand has is summed before any product.
    terms = [[x for x in term if x in output or sum(x in t for t in live) > 1] for term in live]
    sizes = {label: float(size) for label, size in problem.sizes.items()}
    if count <= _EXHAUSTIVE_UP_TO:
        found = [
            cotengrust.optimize_optimal(
                terms, output, sizes, goal, search_outer=count <= 7, use_ssa=True
            )
            for goal in ("flops", "combo", "size")
        ]
    else:
        found = [
            cotengrust.optimize_random_greedy_track_flops(
                terms, output, sizes, _GREEDY_TRIALS, seed=0, use_ssa=True
            )[0]
        ]
    paths = [known, *(_pairwise(steps, count) for steps in found)]
    seconds = {path: path_seconds(problem, path) for path in paths if is_valid(path, count)}
    best = min(seconds, key=seconds.__getitem__)
    if count > 3:
        affordable = 100 * count + math.ceil(5 * seconds[best] / _SECONDS_PER_MOVE)
        moves = min(affordable, 30 * count**2, _MAX_MOVES)
        best = anneal(terms, output, problem.sizes, best, rates_of(problem), moves)
        seconds[best] = path_seconds(problem, best)
    trees = {_tree(path, count): path for path in reversed(seconds)}
    return sorted(trees.values(), key=seconds.__getitem__)


def _pairwise(steps: Sequence[Sequence[int]], operands: int) -> Path:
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


def _tree(path: Path, operands: int) -> frozenset[int]:
    """The same for paths that differ only in the order of independent steps."""
    leaves = [1 << i for i in range(operands)]
    for step in path:
        leaves.append(sum(leaves[i] for i in step))
    return frozenset(leaves)
