"""Makes a recipe runnable for one exact problem, within its memory."""

from dataclasses import dataclass, replace

import torch

from autolayout.contraction.lowerings import LOWERINGS, Lowered
from autolayout.contraction.lowerings.lower import Bucket, build, cheapest, default_recipe, lower
from autolayout.contraction.lowerings.plain import plain_program
from autolayout.contraction.planning.overlap import overlapping
from autolayout.contraction.planning.paths import Path, is_valid
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.splitting import (
    Split,
    chunk_count,
    effective,
    in_convertible_blocks,
    next_split,
)
from autolayout.contraction.runtime import overflow
from autolayout.contraction.runtime.chunks import Chunked
from autolayout.contraction.runtime.whole import Declinable, Whole
from autolayout.errors import MemoryLimitError, UnfitPlanError, UnknownNameError
from autolayout.hardware.devices import backend_for
from autolayout.targets.lookup import on_host
from autolayout.units import DEFAULT_LIMIT, MemoryLimit, format_bytes

Runner = Whole | Chunked

# So many chunks of so little work would spend minutes in Python: the limit is refused instead.
_MANY_CHUNKS = 1 << 18
_SMALL_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True, slots=True)
class Binder:
    problem: Problem
    torch_path: Path
    plain_order: bool  # The result has torch's own stride order, and is ours to allocate.
    keep_arena: bool
    limited: bool = False  # The user has set a limit, which kept memory counts against.
    has_out: bool = False
    bucket: Bucket | None = None
    limit: MemoryLimit = DEFAULT_LIMIT

    def validate(self, recipe: Recipe) -> None:
        """Refuse a stored recipe that does not belong to this equation."""
        if any(step.lowering not in LOWERINGS for step in recipe.steps + recipe.uncompiled):
            raise UnknownNameError("it names an unknown lowering")
        count = len(self.problem.operands)
        if recipe.path and not is_valid(recipe.path, count):
            raise UnfitPlanError("its path does not fit the equation")
        if any(len(step) != min(count, 2) for step in recipe.path):
            raise UnfitPlanError("its path is not pairwise")
        for steps in filter(None, (recipe.steps, recipe.uncompiled)):
            if len(steps) != len(recipe.path) or self.problem.dtype is None:
                raise UnfitPlanError("its steps do not fit the call")
        if recipe.staged is not None and not 0 <= recipe.staged < len(recipe.path) - 1:
            raise UnfitPlanError("it stages no intermediate")
        cuts = [*recipe.split.items(), *recipe.pieces.items()]
        if any(label not in self.problem.sizes or size < 1 for label, size in cuts):
            raise UnfitPlanError("its split does not fit the equation")

    def checks_result(self, recipe: Recipe) -> bool:
        """Whether each result of a recipe is searched for the traces of an overflow."""
        result = self.problem.result
        is_rounded = result.dtype.is_floating_point or result.dtype.is_complex
        if not (is_rounded and on_host(result.device)):  # A look would stall a device's queue.
            return False
        return overflow.has_other_intermediates(self.problem, recipe, self.torch_path)

    def lowered(self, recipe: Recipe) -> Lowered:
        """The program of a recipe that needs no chunks."""
        if recipe.steps:
            return build(self.problem, recipe, self.bucket)
        path = recipe.path or self.torch_path
        return plain_program(self.problem, path, self.plain_order and path == self.torch_path)

    def runner(self, recipe: Recipe) -> Runner:
        """The recipe as it is, whatever memory it needs. Its kernels are not compiled yet."""
        split = effective(self.problem, recipe.split)
        if split or not self.problem.is_local():
            path = recipe.path or self.torch_path
            return self.chunked(recipe, in_convertible_blocks(self.problem, path, split))
        return self._whole(recipe, self.keep_arena and bool(recipe.steps))

    def _whole(self, recipe: Recipe, keeps_memory: bool = False) -> Whole:
        problem, lowered = self.problem, self.lowered(recipe)
        if problem.target.is_host or not lowered.program.kernels:
            return Whole(problem, lowered, keeps_memory)
        return Declinable(problem, lowered, lambda: self._by_torch(recipe))

    def _by_torch(self, recipe: Recipe) -> Runner:
        """The recipe with torch's operators in place of its kernels, within the limit."""
        steps = lower(self.problem, recipe.path, recipe.widen, cheapest).steps
        allowed = backend_for(self.problem.device).allowed_bytes(self.limit)
        plain = Recipe(recipe.path, steps, recipe.widen)
        return replace(self, bucket=None).fitted(plain, allowed)[1]

    def chunked(self, recipe: Recipe, split: Split) -> Chunked:
        # In float16, the sum of one chunk can overflow where the whole sum does not.
        widens = self.problem.dtype == torch.float16 and not self.problem.keeps(split)
        if widens and recipe.steps:
            recipe = replace(recipe, widen=True)

        def make_inner(chunk: Problem) -> Whole:
            if widens and not recipe.steps:
                chunk = replace(chunk, dtype=torch.float32)
            return replace(self, problem=chunk, plain_order=False)._whole(recipe)

        return Chunked(self.problem, split, make_inner, self.keep_arena)

    def fitted(self, recipe: Recipe, allowed: int | None, avoid: str = "") -> tuple[Recipe, Runner]:
        """The recipe, with its chunks cut down until it needs at most `allowed` bytes."""
        if recipe.split:
            recipe = replace(recipe, split=effective(self.problem, recipe.split))
        least = None
        while True:
            runner = self.runner(recipe)
            if isinstance(runner, Chunked) and (allowed is None or runner.peak_bytes <= allowed):
                runner.add_edges()
            if allowed is None or runner.peak_bytes <= allowed:
                return recipe, runner
            least = min(runner.peak_bytes, least or runner.peak_bytes)
            path = recipe.path or self.torch_path
            split = next_split(self.problem, path, recipe.split, runner.buffers, avoid)
            if split is None or (
                chunk_count(self.problem, split) > _MANY_CHUNKS and least < _SMALL_CHUNK_BYTES
            ):
                raise self.too_small(allowed, least, "even in the smallest chunks")
            recipe = replace(recipe, split=split)

    def modelled(self, path: Path, allowed: int | None) -> tuple[Recipe, Runner]:
        """The cost model's steps along a path, in chunks if they must be or hide transfers."""
        problem = self.problem
        start = Recipe() if problem.dtype is None else default_recipe(problem, path)
        split = overlapping(problem, start.path or self.torch_path)
        recipe, runner = self.fitted(replace(start, split=split), allowed)
        if not (recipe.split and recipe.steps):
            return recipe, runner
        steps = default_recipe(problem.cut(recipe.split), path).steps
        return self.fitted(replace(recipe, steps=steps), allowed)

    def too_small(self, allowed: int, needed: int, why: str) -> MemoryLimitError:
        return MemoryLimitError(
            f"einsum {self.problem.equation.name!r} needs {needed} bytes ({format_bytes(needed)}) "
            f"{why}, but the memory limit is {allowed} bytes ({format_bytes(allowed)})"
        )
