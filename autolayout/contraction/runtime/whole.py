"""The runner of a contraction that needs no chunks."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from autolayout.contraction.lowerings import Lowered
from autolayout.contraction.planning.costs import rates_of
from autolayout.contraction.planning.problem import Problem
from autolayout.errors import DeclinedError
from autolayout.program.costs import program_seconds
from autolayout.support.lazy import lazy
from autolayout.targets import calls, kept_memory
from autolayout.targets.kept_memory import ArenaMemory
from autolayout.targets.runner import Runner


class Whole(Runner):
    def __init__(self, problem: Problem, lowered: Lowered, keeps_memory: bool = False) -> None:
        program, _, self.steps, self.buffers, self.copied_bytes, _ = lowered
        super().__init__(program, problem.device, None, keeps_memory, keeps_memory)
        self._problem, self._lowered = problem, lowered
        self.arena_bytes, self.peak_bytes = program.arena.nbytes, program.peak_bytes
        is_small = problem.result.nbytes() < kept_memory.RECYCLED_FROM_BYTES
        # With no memory of its own to give up, it needs no `Bound` around it.
        is_bare = (is_small or not self.target.is_host) and not self.peak_bytes
        self.shortcut = calls.bind_allocating(program) if is_bare else None

    @lazy
    def seconds(self) -> float:
        rates = rates_of(self._problem, self._lowered.dtype)
        by_torch = [rates.step_seconds(*step) + 5 * rates.call for step in self._lowered.work]
        return program_seconds(self.program, rates) + sum(by_torch)


class Declinable(Whole):
    """If one of its kernels declines, torch's operators make the call."""

    def __init__(self, problem: Problem, lowered: Lowered, by_torch: Callable[[], Any]) -> None:
        super().__init__(problem, lowered)
        self._by_torch = functools.cache(by_torch)

    def __call__(
        self, inputs: Sequence[Tensor], out: Tensor | None = None, arena: ArenaMemory | None = None
    ) -> Any:
        with contextlib.suppress(DeclinedError):
            return super().__call__(inputs, out, arena)
        return self._by_torch()(inputs, out)
