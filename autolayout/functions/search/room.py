"""What the memory limit leaves for candidates, before their trials and after."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from autolayout.engine.spec.context import autocast_dtype
from autolayout.engine.tuning.peaks import peak_beside
from autolayout.engine.tuning.timing import Candidate
from autolayout.functions.callee import CallSpec
from autolayout.functions.effects.footprint import working_bytes
from autolayout.functions.effects.shrinking import Shrinking
from autolayout.functions.invocation import Invocation
from autolayout.functions.search.candidates import Draft, as_planned
from autolayout.functions.search.reference import Checker
from autolayout.functions.strategies import compiled
from autolayout.torch_api.profiling import recording_allocations
from autolayout.units import format_bytes

_SPARE_ROOM = 8


class Room:
    """For trials on the call's own arguments."""

    def __init__(self, described: CallSpec, held: int = 0) -> None:
        """`held`: the bytes of the plain result. A trial holds that, and may hold its own twice."""
        self.described = described
        self.wanted_bytes = 0  # The limit under which no candidate would have been left out.
        self._held = held

    def refusal(self, draft: Draft) -> str | None:
        """Why a candidate must not even be tried."""
        described, need = self.described, self.described.plain_need
        if described.allowed is None or need is None:
            return None
        if draft.strategy.is_own:
            need = working_bytes(draft.route.function, described.call) or 0
        need += sum(described.arguments.tensors[name].nbytes for name in draft.recipe.copies)
        if self.has_space_for(need + 2 * self._held):
            return None
        return f"its trial would need {format_bytes(need)}, which the memory limit does not leave"

    def excess(self, candidate: Candidate[Draft]) -> str | None:
        """Why a candidate that has run must leave the race."""
        peak = candidate.peak_bytes or 0
        return None if self.has_space_for(peak) else f"it needs {format_bytes(peak)}"

    def has_space_for(self, nbytes: int) -> bool:
        self.wanted_bytes = max(self.wanted_bytes, nbytes)
        return self.described.allowed is None or nbytes <= self.described.allowed


class ShrunkenRoom(Room):
    """For trials on shrunken arguments: what counts is a candidate's need at full size."""

    def __init__(self, described: CallSpec, checker: Checker, shrinking: Shrinking) -> None:
        super().__init__(described)
        self._checker = checker
        self._shrinking = shrinking

    def refusal(self, draft: Draft) -> None:
        """Every trial fits."""

    def excess(self, candidate: Candidate[Draft]) -> str | None:
        described, draft = self.described, candidate.payload
        need = described.plain_need if candidate.is_plain else None
        if draft.strategy.is_own:
            need = working_bytes(draft.route.function, described.call)
        if need is None:
            run = functools.partial(self._checker.apply, as_planned(described, draft))
            measure = functools.partial(_peak, run)
            need = self._shrinking.extrapolate(measure, described.call)
        if need is None:
            return "its memory cannot be measured under a profiler"
        candidate.peak_bytes = need
        # A static compilation is faster. It is not measured, so it runs only with room to spare.
        if candidate.is_compiled and need * _SPARE_ROOM <= (described.allowed or 0):
            draft.recipe = replace(draft.recipe, static_for=compiled.exact_layouts(described))
        if self.has_space_for(need):
            return None
        return f"it needs about {format_bytes(need)} at full size"


def _peak(run: Callable[[Invocation], object], call: Invocation) -> int | None:
    """A candidate's working memory, from a real run."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    kind = call.tensors[0].device.type
    cast = autocast_dtype(kind)

    def measure() -> int | None:
        with (
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad),
            torch.autocast(kind, cast) if cast else contextlib.nullcontext(),
        ):
            run(call)  # Compiling and lazy set-up are not working memory.
            with recording_allocations() as sizes:
                result = run(call)
        return peak_beside(sizes, result)

    if (peak := measure()) is not None:
        return peak
    # A thread records for one profiler at a time, and this one's is taken.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()
