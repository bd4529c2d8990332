"""Finds good paths: by cotengrust, then by annealing under our cost model.

The searches are bounded by counts and not by the clock, so that they are repeatable.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import cotengrust

from autolayout.contraction.planning import optimizers
from autolayout.contraction.planning.annealing import anneal
from autolayout.contraction.planning.costs import rates_of, usual_rates
from autolayout.contraction.planning.paths import (
    Path,
    is_valid,
    left_to_right,
    pairwise,
    path_seconds,
    walk,
)
from autolayout.contraction.planning.problem import Problem
from autolayout.support.tables import BoundedTable

_EXHAUSTIVE_UP_TO = 9
_FEW_TRIALS = 8
_CALLS = 30  # A search may take as long as so many calls.
_SECONDS_PER_MOVE, _PRODUCTS_PER_MOVE = 5e-6, 100_000
_SHORT_MOVES = 12_000
_FIRST_MOVES, _MAX_MOVES = 100, 20_000  # For each operand.

_found: BoundedTable[list[Path]] = BoundedTable(64)


def good_paths(problem: Problem, known: Path, for_specs: bool = False) -> list[Path]:
    """Distinct paths, the most promising first: the caller's, or else some with `known`.

    `for_specs`: the specs of other calls follow from it, so it must be what release 0.1.0 found.
    """
    count = len(problem.operands)
    if count < 3:
        return [left_to_right(count)]
    if isinstance(problem.optimize, tuple):
        return [problem.optimize]
    live = tuple(map(tuple, problem.live_strides()))
    sizes = tuple(problem.sizes.items())
    is_short = for_specs and problem.equation.suits_torch
    key = live, problem.result.labels, sizes, rates_of(problem), known, problem.optimize, is_short
    return _found.get(key) or _found.remember(key, _search(problem, live, known, is_short))


def quick_path(terms: Sequence[str], output: str, sizes: Mapping[str, int]) -> Path:
    """For the plain call of an equation that torch does not take."""
    return _quick_path(tuple(terms), output, tuple(sizes.items()))


@functools.lru_cache(maxsize=64)
def _quick_path(terms: tuple[str, ...], output: str, sizes: tuple[tuple[str, int], ...]) -> Path:
    if len(terms) < 3:
        return left_to_right(len(terms))
    shared, known = _shared(terms, output), {label: size or 1 for label, size in sizes}
    path = _greedy(*shared, {label: float(size) for label, size in known.items()}, _FEW_TRIALS)
    inputs = [frozenset().union(*step.inputs) for step in walk(terms, output, path)]
    products = sum(math.prod(map(known.__getitem__, labels)) for labels in inputs)
    moves = min(_FIRST_MOVES * len(terms), products // _PRODUCTS_PER_MOVE)
    return anneal(*shared, known, path, usual_rates(), moves)


def _shared(terms: Sequence[Sequence[str]], output: str) -> tuple[list[list[str]], list[str]]:
    """A label that only one operand has is summed before any product."""
    distinct = list(map(dict.fromkeys, terms))
    holders = Counter(itertools.chain(output, *distinct))
    shared = [[label for label in term if holders[label] > 1] for term in distinct]
    return shared, [label for label in output if holders[label] > 1]


def _greedy(
    terms: list[list[str]], output: list[str], sizes: dict[str, float], trials: int
) -> Path:
    search = cotengrust.optimize_random_greedy_track_flops
    return pairwise(search(terms, output, sizes, trials, seed=0, use_ssa=True)[0], len(terms))


def _search(
    problem: Problem, live: Sequence[Sequence[str]], known: Path, is_short: bool
) -> list[Path]:
    if isinstance(problem.optimize, str):
        return [optimizers.path_by_name(problem.optimize, problem.equation, problem.sizes)]
    count, (terms, output) = len(live), _shared(live, problem.result.labels)
    sizes = {label: float(size) for label, size in problem.sizes.items()}
    seconds: dict[Path, float] = {}

    def best_with(path: Path) -> Path:
        if path not in seconds and is_valid(path, count):
            seconds[path] = path_seconds(problem, path)
        return min(seconds, key=seconds.__getitem__)

    best = best_with(known)
    if count == 3 and not is_short:
        for first, second, third in ((0, 1, 2), (0, 2, 1), (1, 2, 0)):
            best_with(((first, second), (third, 3)))
    elif count <= _EXHAUSTIVE_UP_TO:
        for goal in ("flops", "combo", "size"):
            steps = cotengrust.optimize_optimal(
                terms, output, sizes, goal, search_outer=count <= 7, use_ssa=True
            )
            best = best_with(pairwise(steps, count))
    else:
        best = best_with(_greedy(terms, output, sizes, 4 * _FEW_TRIALS))
    if count > 3:
        affordable = _FIRST_MOVES * count + math.ceil(5 * seconds[best] / _SECONDS_PER_MOVE)
        moves = min(affordable, 30 * count**2, _SHORT_MOVES)
        best = best_with(anneal(terms, output, problem.sizes, best, rates_of(problem), moves))
        # A greedy path may cost a thousand times too much, so only now is the call's time known.
        affordable = int(_CALLS * seconds[best] / _SECONDS_PER_MOVE)
        more = min(affordable, 30 * count**2, _MAX_MOVES * count)
        if not is_short and more > 2 * moves:
            best_with(anneal(terms, output, problem.sizes, best, rates_of(problem), more))
    trees = {_tree(path, count): path for path in reversed(seconds)}
    return sorted(trees.values(), key=seconds.__getitem__)


def _tree(path: Path, operands: int) -> frozenset[int]:
    """The same for paths that differ only in the order of independent steps."""
    leaves = [1 << i for i in range(operands)]
    for step in path:
        leaves.append(sum(leaves[i] for i in step))
    return frozenset(leaves)
