"""Tuning a call whose plain form does not fit the memory limit, on shrunken inputs."""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from autolayout.errors import MemoryLimitError, summary
from autolayout.functions.effects import footprint
from autolayout.functions.effects.footprint import Shrinking
from autolayout.functions.effects.output_graph import Wiring
from autolayout.functions.effects.probe import Probe
from autolayout.functions.invocation import Invocation
from autolayout.functions.recipe import Recipe
from autolayout.functions.search.backward import Backward
from autolayout.functions.search.candidates import Contest
from autolayout.functions.search.draft import Contender
from autolayout.functions.search.reference import Judge
from autolayout.functions.strategies import compiled
from autolayout.functions.target import Described, Target
from autolayout.hardware.devices import Backend
from autolayout.interrupts import finishing, own
from autolayout.plan import Condition, Decision
from autolayout.spec.containers import tensors_in
from autolayout.spec.context import autocast_dtype
from autolayout.torch_private import next_node_number, recording_allocations
from autolayout.tuning.budget import Budget
from autolayout.units import format_bytes

_BUDGET_SECONDS = 1.0
_SPARE_ROOM = 8


def does_not_fit(target: Target, need: int, allowed: int, why: str) -> MemoryLimitError:
    return MemoryLimitError(
        f"{target.name} needs about {format_bytes(need)} of working memory, and the limit is "
        f"{format_bytes(allowed)}; {why}. Raise memory_limit, or list a leaner implementation "
        "in strategies"
    )


def plain_need(target: Target, call: Invocation, backend: Backend, allowed: int) -> int | None:
    """The plain call's working memory: predicted, or else extrapolated from small rehearsals."""
    need = footprint.predict(target.function, call)
    if need is not None:
        return need
    for shrinking in footprint.shrinkings(target.function, call, allowed):
        needs = [_rehearsed_need(target, s.apply(call), backend) for s in _pair(shrinking)]
        if needs[0] is not None and needs[1] is not None:
            return shrinking.extrapolate(needs[0], needs[1])
    return None


def _pair(shrinking: Shrinking) -> tuple[Shrinking, Shrinking]:
    return shrinking, shrinking.doubled()


def _rehearsed_need(target: Target, call: Invocation, backend: Backend) -> int | None:
    probe = Probe(target.function, call, backend, rehearsal=True)
    if probe.obstacle():
        return None
    try:
        need = probe.run(lambda *_, **__: footprint.measure(target.function, call))
    except own(Exception):
        return None
    finally:
        probe.undo()
    return need


@dataclass(frozen=True)
class ShrunkenTuning:
    target: Target
    call: Invocation
    described: Described
    backend: Backend
    effort: str
    need: int
    allowed: int

    def decide(self) -> Decision:
        why = "its arguments cannot be shrunk for a trial"
        for shrinking in footprint.shrinkings(self.target.function, self.call, self.allowed):
            small = shrinking.apply(self.call)
            probe = Probe(self.target.function, small, self.backend, rehearsal=True)
            first_node = next_node_number()
            try:
                result = probe.run(self.target.function)
                backward = Backward.of(result, small, first_node)
                wiring = (
                    Wiring.of(tensors_in(result), small.tensors, first_node) if backward else None
                )
                del result
            except own(Exception) as error:
                why = f"it fails on shrunken arguments ({summary(error)})"
                continue
            finally:
                probe.undo()
            judge = Judge(self.target.function, small, probe, backward, self.backend, wiring)
            return finishing(functools.partial(self._race, judge, shrinking), probe.rewind)
        raise self._error(why)

    def _error(self, why: str) -> MemoryLimitError:
        return does_not_fit(self.target, self.need, self.allowed, why)

    def _race(self, judge: Judge, shrinking: Shrinking) -> Decision:
        target = self.target
        if effect := judge.probe.findings.effect or judge.backward_effect():
            raise self._error(f"no other candidate can be checked, since {effect}")
        contest = Contest(target, judge, self.backend, Budget(_BUDGET_SECONDS))
        if contest.reference is None:
            raise self._error("it fails on shrunken arguments")
        contest.contenders["native"].peak_bytes = self.need
        contest.race.reject("native", f"it needs about {format_bytes(self.need)} at full size")
        for name, function in target.implementations.items():
            contender = Contender(name, name, function)
            if contest.enter_implementation(contender):
                predicted = footprint.predict(function, self.call)
                self._admit(contest, contender, judge, shrinking, predicted)
        if target.options.allows("compiled"):
            self._enter_compiled(contest, judge, shrinking)
        contest.race.run()
        elements = tuple(tensor.numel() for tensor in self.described.arguments.tensors.values())
        decision = contest.decide(native_may_win=False, base=Recipe(elements=elements))
        if decision.choice.strategy == "native":
            others = [f"{t.name}: {t.reason}" for t in decision.trials if t.name != "native"]
            raise self._error("; ".join(["no other candidate fits", *others]))
        reason = "the fastest that fits the memory limit, checked and timed on shrunken arguments"
        return replace(decision, reason=reason)

    def _enter_compiled(self, contest: Contest, judge: Judge, shrinking: Shrinking) -> None:
        target = self.target
        reason = compiled.unavailable(target, self.described.device)
        if reason is not None:
            contest.race.conditions.add(Condition("compiler", reason))
        elif not target.options.names("compiled"):
            needs_grad = judge.backward is not None
            reason = compiled.unwanted(
                target, self.described, judge.probe.findings, self.effort, needs_grad
            )
        if reason is not None:
            contest.race.exclude("compiled", "compiled", reason)
            return
        # One dynamic compilation serves the check and both measurements.
        function = compiled.variant(target, self.described, static_for=None)
        contender = Contender("compiled", "compiled", function)
        if contest.enter_compiled(contender):
            self._admit(contest, contender, judge, shrinking, None)
            # A static one is faster. It is not measured, so it runs only with room to spare.
            if (contender.peak_bytes or 0) * _SPARE_ROOM <= self.allowed:
                contender.static_for = compiled.exact_layouts(self.described)

    def _admit(
        self,
        contest: Contest,
        contender: Contender,
        judge: Judge,
        shrinking: Shrinking,
        need: int | None,
    ) -> None:
        """Keep a contender in the race only if it will fit at full size."""
        try:
            if need is None:
                calls = (judge.call, shrinking.doubled().apply(self.call))
                peaks = [_peak(contest, contender, call) for call in calls]
                if peaks[0] is not None and peaks[1] is not None:
                    need = shrinking.extrapolate(peaks[0], peaks[1])
        except own(Exception) as error:
            contest.race.reject(contender.name, summary(error))
            return
        contender.peak_bytes = need
        if need is None:
            contest.race.reject(contender.name, "its memory cannot be measured under a profiler")
        elif need > self.allowed:
            contest.race.reject(contender.name, f"it needs about {format_bytes(need)} at full size")


def _peak(contest: Contest, contender: Contender, call: Invocation) -> int | None:
    """A contender's working memory, from a real run."""
    run = contest.guarded(contender)
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    kind = call.tensors[0].device.type
    cast = autocast_dtype(kind)

    def measure() -> int | None:
        with (
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad),
            torch.autocast(kind, cast) if cast else contextlib.nullcontext(),
        ):
            call.apply(run)  # Compiling and lazy set-up are not working memory.
            with recording_allocations() as sizes:
                result = call.apply(run)
        if not sizes:
            return None
        return max(max(itertools.accumulate(sizes)) - footprint.result_bytes(result), 0)

    if (peak := measure()) is not None:
        return peak
    # A thread records for one profiler at a time, and this one's is taken.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()
