"""A recipe that is ready to run, and what it does when memory runs out or a step overflows."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from autolayout.contraction.planning.paths import path_seconds
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.splitting import chunk_count
from autolayout.contraction.runtime import overflow
from autolayout.contraction.runtime.binding import Binder, Runner
from autolayout.errors import MemoryLimitError
from autolayout.hardware.devices import backend_for
from autolayout.hardware.memory import DeviceMemoryError, is_out_of_memory
from autolayout.support.interrupts import own
from autolayout.targets import kept_memory
from autolayout.targets.kept_memory import new_result

_MAX_FURTHER_CHUNKS = 4096  # With finer ones, the caller is better served by the error.


class Bound:
    def __init__(self, binder: Binder, recipe: Recipe, runner: Runner) -> None:
        self.binder = binder
        self.recipe = recipe
        self.runner = runner

    def entry(self) -> Callable[..., Tensor]:
        """`run`, or something shorter that does the same, with a look at the result if it must."""
        is_usual = not (self.binder.has_out or self.binder.limited)
        run: Callable[..., Tensor] = (is_usual and self.runner.shortcut) or self.run
        if not self.binder.checks_result(self.recipe):
            return run

        def checked(operands: Sequence[Tensor], *out: Tensor) -> Tensor:
            result = run(operands, *out)
            is_suspect = overflow.is_suspect(result, operands, self.binder.limited)
            if is_suspect and (again := self._safer()):
                again(operands, result)
            return result

        return checked

    def _safer(self) -> Runner | None:
        """Torch's own steps or, if those are out of reach, ours in double precision."""
        binder = replace(self.binder, plain_order=False, keep_arena=False)
        problem, path = binder.problem, self.recipe.path or binder.torch_path
        allowed = backend_for(problem.device).allowed_bytes(binder.limit)
        summed = "".join(problem.sizes.keys() - set(problem.result.labels))
        most = overflow.affordable_seconds(problem, path)
        if binder.limited:
            kept_memory.release()
        if path_seconds(problem, binder.torch_path) <= most:
            with contextlib.suppress(MemoryLimitError):
                runner = binder.fitted(Recipe(), allowed, summed)[1]
                if runner.seconds <= most:
                    return runner
        wide = torch.promote_types(problem.result.dtype, torch.float64)
        if wide != problem.result.dtype:
            with contextlib.suppress(MemoryLimitError):
                binder = replace(binder, problem=replace(problem, dtype=wide))
                return binder.fitted(Recipe(path), allowed, summed)[1]
        return None

    def run(self, operands: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        if self.binder.limited:
            allocated = self.binder.problem.result.nbytes() if out is None else 0
            kept_memory.keep_only(self.runner.arena_bytes, allocated)
        try:
            return self.runner(operands, out)
        except own(RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the failed attempt's tensors.
            on_device = isinstance(error, torch.OutOfMemoryError)
            giving_up = (DeviceMemoryError if on_device else MemoryLimitError), str(error)
        return self._in_less_memory(operands, out, *giving_up)

    def _in_less_memory(
        self, operands: Sequence[Tensor], out: Tensor | None, kind: type[Exception], message: str
    ) -> Tensor:
        """Try again without kept memory, then in ever smaller chunks, for this call only.

        Mostly something else is large just now, and the next call will find room again.
        """
        binder, runner = replace(self.binder, keep_arena=False), self.runner
        recipe, result = self.recipe.without_kernels(), binder.problem.result
        most = _MAX_FURTHER_CHUNKS + chunk_count(binder.problem, recipe.split)
        kept_memory.release()
        while chunk_count(binder.problem, recipe.split) <= most:
            try:
                if out is None and runner is not self.runner:  # No chunk makes it smaller.
                    out = new_result(result.window(), result.device, recycle=False)
                return runner(operands, out)
            except own(RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if not runner.peak_bytes or (out is None and runner is not self.runner):
                break
            try:
                recipe, runner = binder.fitted(recipe, runner.peak_bytes // 2)
            except MemoryLimitError:
                break
            runner.prepare()
        raise kind(message)
