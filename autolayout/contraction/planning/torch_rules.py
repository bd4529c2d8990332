"""What `torch.einsum` would do with a call: its path, dtype, stride order, memory and time."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import opt_einsum
import torch
from torch import Tensor

from autolayout.contraction.planning.costs import rates_of
from autolayout.contraction.planning.equation import Equation
from autolayout.contraction.planning.paths import Link, Path, left_to_right, walk
from autolayout.contraction.planning.problem import HALF_DTYPES, Operand, Problem
from autolayout.hardware.allocation import copy_into, empty_strided, order_of
from autolayout.interrupts import own
from autolayout.torch_private import einsum_along, einsum_path_search

# `torch.einsum` itself may be patched to come here.
torch_einsum = torch.functional.einsum

_MAX_PROBE_LABELS = 22  # A probe with more labels in one tensor runs on meta tensors.
_MAX_PROBE_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Outcome:
    dtype: torch.dtype
    order: tuple[int, ...]


def torch_path(equation: Equation, shapes: Sequence[tuple[int, ...]]) -> Path:
    if len(shapes) < 3:
        return left_to_right(len(shapes))
    return _searched_path(equation.text, tuple(shapes), einsum_path_search())


@functools.lru_cache(maxsize=1024)
def _searched_path(text: str, shapes: tuple[tuple[int, ...], ...], strategy: str | None) -> Path:
    if strategy is None:
        return left_to_right(len(shapes))
    try:
        positions, _ = opt_einsum.contract_path(text, *shapes, shapes=True, optimize=strategy)
    except own(ValueError, ArithmeticError):  # It refuses some valid calls, such as empty ones.
        return left_to_right(len(shapes))
    if any(len(step) != 2 for step in positions):
        return left_to_right(len(shapes))
    alive, path = list(range(len(shapes))), []
    for made, step in enumerate(positions, len(shapes)):
        path.append(tuple(alive[i] for i in sorted(step)))
        alive = [number for number in alive if number not in path[-1]] + [made]
    return tuple(path)


def _flat(path: Path, operands: int) -> list[int] | None:
    """A path as torch takes it: positions in a list that shrinks."""
    if operands < 3 or path == left_to_right(operands):
        return None
    alive, flat = list(range(operands)), []
    for made, step in enumerate(path, operands):
        flat += [alive.index(number) for number in step]
        alive = [number for number in alive if number not in step] + [made]
    return flat


def predict(
    equation: Equation, operands: Sequence[Operand], path: Path, autocast: torch.dtype | None
) -> Outcome:
    """Run torch's einsum with every size cut to 2. It raises what the real call would."""
    probes, ties = [], False
    for operand in operands:
        strides = operand.strides
        if len(set(operand.labels)) < len(strides):
            strides = _along_diagonals(operand)
        # Only the order of strides matters, and ranks keep the number of distinct probes small.
        # The dimensions that torch adds to an operand have stride 1.
        ranks = sorted({0, 1, *strides})
        if len(set(strides)) < len(strides):
            live = [step for step, size in zip(strides, operand.shape, strict=True) if size > 1]
            ties = ties or len(set(live) - {0}) < len(live) - live.count(0)
        shape = tuple([size if size < 2 else 2 for size in operand.shape])
        probes.append((shape, tuple(map(ranks.index, strides)), operand.dtype))
    if ties and (shapes := _ranked_shapes(operands)):
        probes = [(shape, *probe[1:]) for shape, probe in zip(shapes, probes, strict=True)]
    # Autocast's rules differ between devices.
    device = operands[0].device if autocast else None
    return _probe(
        equation.text, equation.terms, equation.output, tuple(probes), path, autocast, device
    )


def _along_diagonals(operand: Operand) -> tuple[int, ...]:
    """Strides that give the same diagonals: a label's first dimension takes the whole step."""
    steps = dict.fromkeys(operand.labels, 0)
    for label, stride in zip(operand.labels, operand.strides, strict=True):
        steps[label] += stride
    return tuple([steps.pop(label, 0) for label in operand.labels])


def _ranked_shapes(operands: Sequence[Operand]) -> list[tuple[int, ...]] | None:
    """Small sizes in the order of the real ones, by which torch sorts equal strides."""
    ranks = sorted({0, 1}.union(*(operand.shape for operand in operands)))
    shapes = [tuple(map(ranks.index, operand.shape)) for operand in operands]
    pairs = zip(operands, shapes, strict=True)
    sizes = {pair for x, shape in pairs for pair in zip(x.labels, shape, strict=True)}
    return shapes if math.prod(size for _, size in sizes) <= _MAX_PROBE_ELEMENTS else None


@functools.lru_cache(maxsize=4096)
def _probe(
    text: str,
    terms: tuple[str, ...],
    output: str,
    probes: tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype], ...],
    path: Path,
    autocast: torch.dtype | None,
    device: torch.device | None,
) -> Outcome:
    live = [
        [label for label, size in zip(term, shape, strict=True) if size > 1]
        for term, (shape, _, _) in zip(terms, probes, strict=True)
    ]
    widest = max(len(x) for link in walk(live, output, path) for x in (*link.inputs, link.output))
    big = widest > _MAX_PROBE_LABELS
    tensors = [
        torch.zeros(
            1 + sum(strides) * max(shape, default=0),
            dtype=dtype,
            device="meta" if big else device or "cpu",
        ).as_strided(shape, strides)
        for shape, strides, dtype in probes
    ]
    # The outcome is remembered, so it must not depend on an autocast that is not an argument.
    with contextlib.nullcontext() if autocast else torch.autocast("cpu", enabled=False):
        result = einsum_along(text, tensors, _flat(path, len(probes)))
    dtype = result.dtype
    if big and autocast and dtype == torch.float32:  # Meta tensors ignore autocast.
        dtype = autocast
    return Outcome(dtype, order_of(result.shape, result.stride()))


class Plain:
    """Torch's own einsum along a path, with its memory known beforehand."""

    def __init__(self, problem: Problem, path: Path, returns_result: bool) -> None:
        """`returns_result`: torch's result has the strides that are wanted, and needs no copy."""
        self._problem = problem
        self._flat = _flat(path, len(problem.operands))
        self._returns_result = returns_result
        self._casts = any(problem.dtype not in (None, x.dtype) for x in problem.operands)
        self.steps = [f"torch.einsum({problem.equation.text!r})"]
        self.buffers: list[tuple[frozenset[str], int]] = []
        self.workspace_bytes = self.peak_bytes = self.copied_bytes = 0
        self.seconds = 0.0
        self._account(path)

    def _account(self, path: Path) -> None:
        problem = self._problem
        dtype = problem.dtype or problem.result.dtype
        rates, count = rates_of(problem, dtype), problem.count
        terms = [
            [label for label, size in zip(x.labels, x.shape, strict=True) if size > 1]
            for x in problem.operands
        ]
        held = []  # The bytes of converted operands, then of intermediates.
        for term, operand in zip(terms, problem.operands, strict=True):
            converted = operand.dtype != dtype or operand.lazy
            held.append(self._buffer(frozenset(term), dtype, operand.shape) if converted else 0)
        for made, link in enumerate(walk(terms, problem.result.labels, path), len(terms)):
            present = frozenset().union(*link.inputs)
            copies = 0
            if len(link.inputs) > 1 and present != link.output:
                for side, (number, labels) in enumerate(
                    zip(link.numbers, link.inputs, strict=True)
                ):
                    other = link.inputs[1 - side]
                    if number >= len(terms) or not self._is_matrix(number, other, link.output):
                        copies += self._buffer(labels, dtype)
            copies += self._summing_bytes(link, dtype)
            is_result = made == len(terms) + len(path) - 1 and self._returns_result
            held.append(0 if is_result else self._buffer(link.output, dtype))
            self.peak_bytes = max(self.peak_bytes, sum(held) + copies)
            self.copied_bytes += copies
            moved = sum(map(count, link.inputs)) + count(link.output) + 4 * copies / dtype.itemsize
            self.seconds += rates.step_seconds(count(present), moved) + 5 * rates.call
            for number in link.numbers:
                if number >= len(terms):
                    held[number] = 0

    def _summing_bytes(self, link: Link, dtype: torch.dtype) -> int:
        """On the CPU, a half-precision sum over several dimensions may copy all to float32."""
        if dtype not in HALF_DTYPES or self._problem.device.type != "cpu":
            return 0
        nbytes = 0
        for side, labels in enumerate(link.inputs):
            kept = labels & link.output.union(*link.inputs[:side], *link.inputs[side + 1 :])
            if len(labels - kept) > 1:
                nbytes += self._buffer(labels, torch.float32) + self._buffer(kept, torch.float32)
        return nbytes

    def _buffer(
        self, labels: frozenset[str], dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> int:
        elements = self._problem.count(labels) if shape is None else math.prod(shape)
        self.buffers.append((labels, elements * dtype.itemsize))
        return elements * dtype.itemsize

    def _is_matrix(self, number: int, other: frozenset[str], output: frozenset[str]) -> bool:
        """Whether torch can surely hand this operand to BLAS without a copy."""
        operand = self._problem.operands[number]
        strides = operand.live_strides()
        if len(strides) != sum(size > 1 for size in operand.shape):
            return False
        ordered = [label for label in self._problem.result.labels if label in strides]
        summed = sorted(strides.keys() - output, key=self._problem.equation.typed_names.__getitem__)
        batch, free = [x for x in ordered if x in other], [x for x in ordered if x not in other]
        sizes = self._problem.sizes
        merges = all(
            strides[outer] == strides[inner] * sizes[inner]
            for group in (batch, free, summed)
            for outer, inner in itertools.pairwise(group)
        )
        inner = sorted((strides[g[-1]], self._problem.count(g)) for g in (free, summed) if g)
        in_rows = not inner or (inner[0][0] == 1 and all(s >= inner[0][1] for s, _ in inner[1:]))
        return merges and in_rows and other.issuperset(summed)

    def prepare(self) -> None:
        """There is nothing to compile."""

    def __call__(
        self, operands: Sequence[Tensor], out: Tensor | None = None, workspace: object = None
    ) -> Tensor:
        problem = self._problem
        tensors = [x.to(problem.dtype) for x in operands] if self._casts else list(operands)
        result = einsum_along(problem.equation.text, tensors, self._flat)
        if out is None:
            if self._returns_result:
                return result
            wanted = problem.result
            out = empty_strided(wanted.shape, wanted.strides, wanted.dtype, wanted.device)
        return copy_into(out, result)
