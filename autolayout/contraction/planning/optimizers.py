"""The option `optimize`: a path, a name or an optimiser, as opt_einsum takes them."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import opt_einsum

from autolayout.contraction.planning.equation import Equation
from autolayout.contraction.planning.paths import Path, left_to_right, pairwise, walk
from autolayout.support.interrupts import own

_FORMS = "a path such as [(1, 2), (0, 1)], the name of a search, or an optimiser"


class Optimizer:
    """A callable, or a tree of cotengra's. In a signature it counts by its identity."""

    def __init__(self, given: Any) -> None:
        self.given = given

    def __hash__(self) -> int:
        return id(self.given)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimizer) and other.given is self.given


Optimize = str | tuple[tuple[int, ...], ...] | Optimizer | None  # A path has opt_einsum's form.


def read_optimize(given: Any) -> Optimize:
    """True and False leave the path to our own search, as None does."""
    if given is None or isinstance(given, bool):
        return None
    if isinstance(given, str):
        try:
            opt_einsum.paths.get_path_fn(given.lower())
        except own(KeyError):
            raise ValueError(
                f"einsum: optimize={given[:40]!r} is no search of opt_einsum's, such as 'greedy', "
                "'dp' or 'auto-hq'; cotengra adds its own when it is imported"
            ) from None
        return given.lower()
    if callable(given) or hasattr(given, "get_path"):
        return Optimizer(given)
    try:
        steps = given[1:] if len(given) and isinstance(given[0], str) else given  # NumPy's form.
        return tuple([tuple(map(operator.index, step)) for step in steps])
    except own(TypeError, KeyError):
        raise TypeError(f"einsum: optimize must be {_FORMS}, not {repr(given)[:60]}") from None


def settled(optimize: Optimize, equation: Equation, sizes: Mapping[str, int]) -> str | Path | None:
    """A name stays one, since its search runs only if no plan is stored. The rest give a path."""
    if optimize is None or isinstance(optimize, str):
        return optimize
    if not isinstance(optimize, Optimizer):
        return _from_positions(optimize, equation, sizes)
    if hasattr(given := optimize.given, "get_path"):
        return _from_positions(given.get_path(), equation, sizes)
    return _searched(given, equation, sizes)


def path_by_name(name: str, equation: Equation, sizes: Mapping[str, int]) -> Path:
    return _searched(opt_einsum.paths.get_path_fn(name), equation, sizes)


def _searched(search: Any, equation: Equation, sizes: Mapping[str, int]) -> Path:
    if len(equation.terms) < 3:
        return left_to_right(len(equation.terms))
    terms, output = list(map(frozenset, equation.terms)), frozenset(equation.output)
    no_limit = [] if hasattr(search, "search") else [None]  # Some of cotengra's take none.
    return _from_positions(search(terms, output, dict(sizes), *no_limit), equation, sizes)


def _from_positions(
    steps: Sequence[Sequence[int]], equation: Equation, sizes: Mapping[str, int]
) -> Path:
    """Each step takes positions out of a list of the operands, and appends its result."""
    count = len(equation.terms)
    held, path = list(range(count)), list[tuple[int, ...]]()
    for index, step in enumerate(steps):
        if not step or len(set(step)) < len(step) or min(step) < 0 or max(step) >= len(held):
            raise ValueError(
                f"einsum: step {index} of the path in optimize is {str(tuple(step))[:60]}, "
                f"but must name distinct positions below {len(held)}"
            )
        path.append(tuple([held[position] for position in step]))
        for position in sorted(step, reverse=True):
            del held[position]
        held.append(count + index)
    if len(held) > 1:
        raise ValueError(f"einsum: the path in optimize leaves {len(held)} of {count} operands")
    return _in_pairs(tuple(path), equation, sizes) or left_to_right(count)


def _in_pairs(path: Path, equation: Equation, sizes: Mapping[str, int]) -> Path:
    """A step of over two inputs is made in the greedy order."""
    count = len(equation.terms)
    numbers, steps = list(range(count)), list[list[int]]()
    for step in walk(equation.terms, equation.output, path):
        own_numbers = [numbers[i] for i in step.numbers]
        inner: Any = [range(len(own_numbers))]
        if len(own_numbers) > 2:
            positions = opt_einsum.paths.greedy(list(step.inputs), step.output, dict(sizes))
            inner = opt_einsum.paths.linear_to_ssa(positions)
        for part in inner:
            steps.append([own_numbers[i] for i in part])
            own_numbers.append(count + len(steps) - 1)
        numbers.append(own_numbers[-1])
    return pairwise(steps, count)
