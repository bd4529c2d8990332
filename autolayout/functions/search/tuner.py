"""Tuning a `dispatch` call: the real call under the probe, then, if it may run again, a race."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autolayout.errors import summary, warn_once
from autolayout.functions.effects import footprint
from autolayout.functions.effects.facts import study_of
from autolayout.functions.effects.probe import Probe
from autolayout.functions.invocation import Invocation, Made
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime import copies as layouts
from autolayout.functions.runtime import required_copies
from autolayout.functions.runtime.guard import Copies
from autolayout.functions.search.backward import Backward
from autolayout.functions.search.candidates import Contest
from autolayout.functions.search.entrants import Entrants, Room
from autolayout.functions.search.reference import Judge, Outcome
from autolayout.functions.search.shrinking import ShrunkenTuning, plain_need
from autolayout.functions.target import Described, Target
from autolayout.hardware import devices
from autolayout.hardware.memory import is_out_of_memory
from autolayout.interrupts import finishing, own
from autolayout.plan import LEFT_ALONE, NATIVE, Choice, Condition, Decision
from autolayout.provisional import OUT_OF_MEMORY
from autolayout.spec.containers import tensors_in
from autolayout.torch_private import next_node_number
from autolayout.tuning.budget import Budget
from autolayout.tuning.noise import span
from autolayout.units import format_bytes

ON_COPIES = Recipe(required=True).choice("contiguous")

_SET_UP = Condition("state", "the change may be a one-time set-up")
_REMEDY = "It is tuned once a call changes nothing; if every call does, dispatch only its pure part"


@dataclass(frozen=True)
class Allowance:
    """What a race may cost: so many plain calls, and so many seconds more."""

    calls: int
    seconds: float


_ALLOWANCES = {
    "quick": Allowance(8, 0.06),
    "normal": Allowance(11, 0.11),
    "full": Allowance(60, 2.0),
}


class Tuner:
    def __init__(
        self, target: Target, call: Invocation, described: Described, allowed: int | None
    ) -> None:
        self.made: Made | None = None
        self._target = target
        self._call = call
        self._described = described
        self._allowed = allowed
        self._backend = devices.backend_for(described.device)
        self._need: int | None = None
        self.wanted_bytes = 0  # The limit under which no candidate would have been left out.

    def decide(self, effort: str, hints: Sequence[Choice]) -> Decision:
        target, call = self._target, self._call
        if opaque := self._described.opaque:
            return _left_alone(f"it takes a {opaque}, which a spec cannot see into")
        if self._allowed is not None:
            need = self._need = plain_need(target, call, self._backend, self._allowed)
            if need is None:
                message = f"the memory of {target.name} cannot be predicted, so it is not limited"
                warn_once(("unpredictable", self._described.spec.target), message)
            elif need > self._allowed:
                self.wanted_bytes = need
                return ShrunkenTuning(
                    target, call, self._described, self._backend, effort, need, self._allowed
                ).decide()
        probe = Probe(target.function, call, self._backend)
        if obstacle := probe.obstacle():
            return _left_alone(obstacle)
        strided = bool(required_copies.contiguous_steps(call))
        if target.options.contiguous_only and strided and (decision := self._start_on_copies()):
            return decision
        first_node = next_node_number()
        try:
            result = probe.run(target.function)
        except own(RuntimeError) as error:
            if not (strided and required_copies.is_stride_error(error)) or probe.findings.effect:
                raise
            probe.rewind()
            return Decision(ON_COPIES, "the plain call fails on these strides")
        if effect := probe.findings.effect:
            self.made = Made(result)
            if probe.findings.may_be_set_up:
                return _left_alone(f"{effect}. {_REMEDY}").under(_SET_UP)
            return _left_alone(effect)
        # A float, such as a dropout rate, can steer the function as a tensor's value can.
        probe.findings.branches |= self._described.arguments.has_varying_numbers
        if probe.findings.draws and probe.findings.branches:
            probe.findings.layout_matters = "it draws random numbers, which depend on the layout"
        needs_grad = any(tensor.requires_grad for tensor in tensors_in(result))
        backward = Backward.of(result, call, first_node)
        judge = Judge(target.function, call, probe, backward, self._backend)
        held = footprint.result_bytes(result)
        del result
        return finishing(lambda: self._race(judge, effort, hints, held, needs_grad), probe.rewind)

    def _race(
        self, judge: Judge, effort: str, hints: Sequence[Choice], held: int, wired: bool
    ) -> Decision:
        target, described = self._target, self._described
        base, room = Recipe(), None
        if self._allowed is not None and self._need is not None:
            base = Recipe(elements=tuple(t.numel() for t in described.arguments.tensors.values()))
            # A trial holds the plain result, and may hold its own twice.
            room = Room(self._need, self._allowed - 2 * held)
            if self._need + held > self._allowed:
                self.wanted_bytes = self._need + 2 * held
                reason = f"the limit of {format_bytes(self._allowed)} leaves no room for trials"
                return Decision(replace(base, peak_bytes=self._need).choice("native"), reason)
        try:
            if effect := judge.backward_effect():
                return _left_alone(effect)
            if wired:
                study_of(target, self._call, described).wiring = judge.read_wiring()
        except own(Exception) as error:
            decision = _left_alone(f"its backward fails in a trial ({summary(error)})")
            return decision.under(OUT_OF_MEMORY) if is_out_of_memory(error) else decision
        allowance = _ALLOWANCES[effort]
        budget = Budget(allowance.seconds)
        contest = Contest(target, judge, self._backend, budget)
        if contest.reference is None:
            return _left_alone("it fails when it is run again").under(*contest.race.conditions)
        # The warm-up may have paid for lazy set-up, so the budget rests on a proper sample.
        contest.race.time_newcomers()
        budget.seconds = allowance.seconds + allowance.calls * contest.race.best_seconds()
        budget.seconds += max(budget.spent() - 3 * contest.race.best_seconds(), 0.0)
        findings, needs_grad = judge.probe.findings, judge.backward is not None
        entrants = Entrants(
            target, self._call, described, contest, findings, budget, effort, needs_grad, room
        )
        for hint in hints:
            entrants.race_hint(hint)
        if not hints:
            entrants.race_all()
        if self._allowed is not None:
            self.wanted_bytes = self._allowed + (room.lacking if room else 0)
            self._reject_over_limit(contest, self._allowed)
        return contest.decide(target.options.allows("native"), base)

    def _reject_over_limit(self, contest: Contest, allowed: int) -> None:
        for candidate, _ in contest.race.standings():
            peak = contest.contenders[candidate.name].peak_bytes or 0
            if peak > allowed and candidate.name != "native":
                self.wanted_bytes = max(self.wanted_bytes, peak)
                contest.race.reject(candidate.name, f"it needs {format_bytes(peak)}")

    def _start_on_copies(self) -> Decision | None:
        """Make the first run on copies. Returns None if the plain call can take over from it."""
        target, call = self._target, self._call
        copies = Copies(call, required_copies.contiguous_steps(call))
        # Code that may need its copies gets them for good; other code can be tried, and undone.
        for_real = target.survey.may_need_contiguous
        probe = Probe(target.function, copies.call, self._backend, rehearsal=not for_real)
        sums = [layouts.checksum(copy) for copy in copies.tensors]
        result = None
        try:
            result = probe.run(target.function)
        except own(Exception):
            if for_real:
                raise
            probe.undo()
            return None
        finally:
            if for_real and probe.findings.effect:
                changed = [
                    i for i, t in enumerate(copies.tensors) if layouts.checksum(t) != sums[i]
                ]
                result = copies.write_back(result, sorted({*changed, *copies.written()}))
        if for_real and (effect := probe.findings.effect):
            self.made = Made(result)
            return Decision(ON_COPIES, f"it runs on copies as asked, and only once, since {effect}")
        judge = Judge(target.function, copies.call, probe, None, self._backend)
        reference = judge.reference(Outcome(result, []))
        probe.undo()
        if probe.findings.effect:
            return None
        roomy = call.swapped({id(tensor): _with_room(tensor) for tensor in copies.originals})
        rehearsal = Probe(target.function, roomy, self._backend, rehearsal=True)
        try:
            fault = judge.difference(Outcome(rehearsal.run(target.function), []), reference)
        except own(Exception) as error:
            return Decision(ON_COPIES, f"the plain call fails on these strides ({summary(error)})")
        finally:
            rehearsal.undo()
        # Torch's own functions never ignore strides, though some return uninitialised memory.
        is_torchs = (
            getattr(torch, getattr(target.function, "__name__", ""), None) is target.function
        )
        findings, asks = probe.findings, target.survey.asks_for_strides
        means_it = is_torchs or asks or findings.layout_matters or findings.draws
        if fault is None or means_it or rehearsal.findings.effect:
            return None
        return Decision(ON_COPIES, f"it ignores strides: without the copies, {fault}")


def _left_alone(reason: str) -> Decision:
    return Decision(NATIVE, LEFT_ALONE + reason)


def _with_room(tensor: Tensor) -> Tensor:
    """The tensor in memory so long that a kernel which ignores strides stays inside it."""
    length = span(tensor)
    if length >= tensor.numel():
        return tensor
    memory = tensor.new_zeros(tensor.numel())
    memory[:length] = tensor.detach().as_strided((length,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride()).requires_grad_(tensor.requires_grad)
