"""What `torch.einsum` would do with a call: its path, and its result's dtype and order."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import opt_einsum
import torch
from torch import Tensor

from autolayout.contraction.planning.equation import Equation
from autolayout.contraction.planning.path_search import quick_path
from autolayout.contraction.planning.paths import Path, left_to_right, walk
from autolayout.contraction.planning.problem import Operand
from autolayout.contraction.planning.stepwise import promoted, stepwise
from autolayout.program.call import Call, named
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.strides import order_of
from autolayout.torch_api.einsum import einsum_along, einsum_path_search

# `torch.einsum` itself may be patched to come here.
torch_einsum = torch.functional.einsum

_MAX_PROBE_LABELS = 22  # A probe with more labels in one tensor runs on meta tensors.
_MAX_PROBE_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class TorchResult:
    dtype: torch.dtype
    order: tuple[int, ...]


def torch_path(equation: Equation, sizes: dict[str, int]) -> Path:
    """The path that torch gets from opt_einsum, without the cost of parsing the call again."""
    if not equation.suits_torch:
        return quick_path(equation.terms, equation.output, sizes)
    count, strategy = len(equation.terms), einsum_path_search()
    if count < 3 or strategy is None:
        return left_to_right(count)
    search = opt_einsum.paths.get_path_fn(strategy)
    positions = search(
        list(map(frozenset, equation.terms)), frozenset(equation.output), sizes, None
    )
    if any(len(step) != 2 for step in positions):
        return left_to_right(count)
    steps = opt_einsum.paths.linear_to_ssa([sorted(step) for step in positions])
    return tuple([(int(first), int(second)) for first, second in steps])


@functools.lru_cache(maxsize=1024)
def flat_path(path: Path) -> list[int] | None:
    """A path as torch takes it: positions in a list that shrinks. None is from left to right."""
    if len(path) < 2 or path == left_to_right(len(path) + 1):
        return None
    return [int(position) for step in opt_einsum.paths.ssa_to_linear(path) for position in step]


def along(equation: Equation, shapes: Sequence[Sequence[int]], path: Path) -> Call:
    """Torch's own computation of any equation along a path, as a function of the operands."""
    if not equation.suits_torch:
        return stepwise(equation, shapes, path)
    return named(_einsum, equation.text, flat_path(path))


def _einsum(text: str, path: list[int] | None, *operands: Tensor) -> Tensor:
    return einsum_along(text, operands, path)


def torch_result(
    equation: Equation, operands: Sequence[Operand], path: Path, autocast: torch.dtype | None
) -> TorchResult:
    """Run torch's einsum with every size cut to 2. It raises what the real call would."""
    if not equation.suits_torch:
        dtype = promoted([operand.dtype for operand in operands])
        is_cast = autocast and len(operands) > 1 and dtype in (*HALF_DTYPES, torch.float32)
        return TorchResult((is_cast and autocast) or dtype, tuple(range(len(equation.output))))
    probes, ties = [], False
    for operand in operands:
        strides = operand.strides
        if len(set(operand.labels)) < len(strides):
            strides = _along_diagonals(operand)
        # Only the order of strides matters, and ranks keep the number of distinct probes small.
        # The dimensions that torch adds to an operand have stride 1.
        ranks = _distinct([0, 1, *strides])
        live = [
            step for step, size in zip(strides, operand.shape, strict=True) if size > 1 and step
        ]
        ties = ties or len(_distinct(live)) < len(live)
        shape = tuple([size if size < 2 else 2 for size in operand.shape])
        probes.append((shape, tuple(map(ranks.index, strides)), operand.dtype))
    if ties and (shapes := _ranked_shapes(operands)):
        probes = [(shape, *probe[1:]) for shape, probe in zip(shapes, probes, strict=True)]
    # Autocast's rules differ between devices.
    device = operands[0].device if autocast else None
    return _probe(equation, tuple(probes), path, autocast, device)


def _distinct(numbers: list[int]) -> list[int]:
    """`sorted(set(numbers))`, by comparisons only: hashing would pin a symbolic number."""
    return [number for number, _ in itertools.groupby(sorted(numbers))]


def _along_diagonals(operand: Operand) -> tuple[int, ...]:
    """Strides that give the same diagonals: a label's first dimension takes the whole step."""
    steps = dict.fromkeys(operand.labels, 0)
    for label, stride in zip(operand.labels, operand.strides, strict=True):
        steps[label] += stride
    return tuple([steps.pop(label, 0) for label in operand.labels])


def _ranked_shapes(operands: Sequence[Operand]) -> list[tuple[int, ...]] | None:
    """Small sizes in the order of the real ones, by which torch sorts equal strides."""
    ranks = _distinct([0, 1, *(size for operand in operands for size in operand.shape)])
    shapes = [tuple(map(ranks.index, operand.shape)) for operand in operands]
    pairs = zip(operands, shapes, strict=True)
    sizes = {pair for x, shape in pairs for pair in zip(x.labels, shape, strict=True)}
    return shapes if math.prod(size for _, size in sizes) <= _MAX_PROBE_ELEMENTS else None


@functools.lru_cache(maxsize=4096)
def _probe(
    equation: Equation,
    probes: tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype], ...],
    path: Path,
    autocast: torch.dtype | None,
    device: torch.device | None,
) -> TorchResult:
    live = [
        [label for label, size in zip(term, shape, strict=True) if size > 1]
        for term, (shape, _, _) in zip(equation.terms, probes, strict=True)
    ]
    steps = walk(live, equation.output, path)
    big = any(len(x) > _MAX_PROBE_LABELS for step in steps for x in (*step.inputs, step.output))
    tensors = [
        torch.zeros(
            1 + sum(strides) * max(shape, default=0),
            dtype=dtype,
            device="meta" if big else device or "cpu",
        ).as_strided(shape, strides)
        for shape, strides, dtype in probes
    ]
    # The answer is remembered, so it must not depend on an autocast that is not an argument.
    with contextlib.nullcontext() if autocast else torch.autocast("cpu", enabled=False):
        result = einsum_along(equation.text, tensors, flat_path(path))
    dtype = result.dtype
    if big and autocast and dtype == torch.float32:  # Meta tensors ignore autocast.
        dtype = autocast
    return TorchResult(dtype, order_of(result.shape, result.stride()))
