"""The inputs on which candidates are timed and checked: the call itself, or a slice of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autolayout.contraction.planning.paths import Path, path_seconds, walk
from autolayout.contraction.planning.problem import Operand, Problem
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.splitting import CONVERTED_BLOCK_BYTES, sliced_until
from autolayout.contraction.runtime.binding import Binder
from autolayout.contraction.runtime.stored import Stored
from autolayout.engine.spec.context import float32_precision
from autolayout.engine.tuning.check import mismatch
from autolayout.engine.tuning.noise import noise_like
from autolayout.hardware.memmaps import release_pages
from autolayout.support.dtypes import widened
from autolayout.support.lazy import lazy
from autolayout.support.strides import span

_SAMPLE_ELEMENTS = 256
_FEW_ELEMENTS = 16
_MAX_EXTRA_BYTES = 256 << 20


@dataclass(frozen=True)
class TrialInputs:
    binder: Binder
    tensors: Sequence[Tensor]
    allowed: int | None  # What is left of the limit beside the trial's own tensors.
    path: Path

    def check(self, result: Tensor) -> str | None:
        """Compare a grid of the result's elements, both ends included, with torch's."""
        problem, kind = self.binder.problem, self.binder.problem.device.type
        actual, expected = _sampled(result, problem.result, self._grid), self._reference
        if result.dtype.to_real() == torch.float32 and float32_precision(kind) != "ieee":
            actual, expected = _in_bfloat16(actual), _in_bfloat16(expected)
        steps = walk([x.labels for x in problem.operands], problem.result.labels, self.path)
        terms = sum(problem.count(frozenset().union(*x.inputs) - x.output) for x in steps)
        return mismatch(actual, expected, terms, self._typical())

    @lazy
    def _grid(self) -> dict[str, int]:
        return _grid(self.binder.problem.result)

    @lazy
    def _reference(self) -> Tensor:
        problem = self.binder.problem
        tensors = []
        for tensor, operand, live in zip(
            self.tensors, problem.operands, problem.live_strides(), strict=True
        ):
            # Torch would multiply out a summed label that is expanded, but not one of size 1.
            flat = {x: 1 for x in operand.labels if x not in live and x not in self._grid}
            tensors.append(_sampled(tensor, operand, {**self._grid, **flat}))
        dtype = problem.dtype and widened(problem.dtype)
        sample = problem.cut(self._grid)
        sample = replace(
            sample,
            operands=tuple(
                replace(operand, shape=tuple(tensor.shape), strides=tensor.stride())
                for operand, tensor in zip(sample.operands, tensors, strict=True)
            ),
            result=replace(
                sample.result.packed(sample.result.device), dtype=dtype or sample.result.dtype
            ),
            dtype=dtype,
        )
        binder = Binder(sample, self.path, plain_order=False, keep_arena=False)
        _, runner = binder.fitted(Recipe(self.path), self.allowed and max(self.allowed, 1 << 18))
        return runner(tensors).to(problem.result.dtype)

    def _typical(self) -> float:
        """The size of a sum of random terms, where the result is too small to show it."""
        problem = self.binder.problem
        if problem.count(self._grid) >= _FEW_ELEMENTS:
            return 0.0
        summed = problem.count(problem.sizes.keys() - set(problem.result.labels))
        pairs = zip(self.tensors, problem.operands, strict=True)
        means = torch.stack([_sample_of(*pair).abs().double().mean() for pair in pairs])
        return float((means.log().sum() + math.log(summed) / 2).exp())  # No factor overflows.


def trial_inputs(
    binder: Binder, tensors: Sequence[Tensor], allowed: int | None, path: Path, fraction: float
) -> TrialInputs:
    """A trial with about `fraction` of the work. Operands that prove nothing become noise."""
    problem = binder.problem
    spare = _MAX_EXTRA_BYTES if allowed is None else min(allowed // 4, _MAX_EXTRA_BYTES)
    if any(x.converted for x in problem.wholes):
        spare = min(spare, 2 * CONVERTED_BLOCK_BYTES)
    overhead = path_seconds(problem.cut(dict.fromkeys(problem.sizes, 1)), path)
    work = (path_seconds(problem, path) - overhead) * fraction

    def small_enough(piece: Problem) -> bool:
        # Beside the caller's own `out`, a trial's result is working memory.
        fits = not binder.has_out or piece.result.nbytes() <= spare
        fits &= sum(x.nbytes() for x in piece.operands if x.grain is not None) <= spare
        return fits and (fraction >= 1 or path_seconds(piece, path) - overhead <= work)

    piece = sliced_until(problem, path, small_enough)
    piece = replace(piece, result=piece.result.packed(piece.result.device))
    extra = piece.result.nbytes() if binder.has_out else 0
    inputs, noise = [], 0
    for seed, (tensor, operand) in enumerate(zip(tensors, problem.operands, strict=True)):
        block = operand.block(tensor.detach() if operand.grain is None else tensor, {}, piece.sizes)
        if isinstance(block, Stored):
            block = block.read()
            extra += block.nbytes
        nbytes = span(block) * block.element_size()
        if noise + nbytes <= spare and not operand.mapped and _is_dull(block, piece.operands[seed]):
            block, noise = noise_like(block, seed), noise + nbytes
        inputs.append(block)
    operands = [x if x.grain is None else x.packed(x.device) for x in piece.operands]
    piece = replace(piece, operands=tuple(operands))
    left = None if allowed is None else allowed - extra - noise
    return TrialInputs(replace(binder, problem=piece), inputs, left, path)


def _in_bfloat16(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).bfloat16()


def _is_dull(tensor: Tensor, operand: Operand) -> bool:
    sample = _sample_of(tensor, operand).flatten()
    return bool((sample == sample[0]).all() or not sample.isfinite().all())


def _sample_of(tensor: Tensor, operand: Operand) -> Tensor:
    sample = _sampled(tensor, operand, _grid(operand)).to("cpu", copy=True)
    release_pages(tensor)
    return sample


def _grid(operand: Operand) -> dict[str, int]:
    """How many indices of each label to look at."""
    sizes = sorted(zip(operand.shape, operand.labels, strict=True))
    grid, room = {}, float(_SAMPLE_ELEMENTS)
    for done, (size, label) in enumerate(sizes):
        even = int(room ** (1 / (len(sizes) - done)))
        grid[label] = min(size, max(even, 2 if room >= 2 else 1))
        room /= grid[label]
    return grid


def _sampled(tensor: Tensor, operand: Operand, grid: dict[str, int]) -> Tensor:
    """Evenly spaced indices of each label in `grid`, which end with the last."""
    slices = []
    for label, size in zip(operand.labels, operand.shape, strict=True):
        count = min(grid.get(label, size), size)
        step = (size - 1) // (count - 1) if count > 1 else 1
        slices.append(slice(size - 1 - step * (count - 1), None, step))
    return tensor[tuple(slices)]
