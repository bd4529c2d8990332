"""A plan other than the plain call, as it runs: copy, call, guard, restore the strides."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autolayout.errors import UnfitPlanError, summary
from autolayout.functions.effects import output_graph
from autolayout.functions.effects.facts import Study
from autolayout.functions.effects.output_graph import Wiring
from autolayout.functions.effects.snapshot import Snapshot, is_only_worker, rng_states
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.recipe import Output
from autolayout.functions.runtime import copies as layouts
from autolayout.functions.runtime import outputs as results
from autolayout.functions.runtime.copies import Order
from autolayout.functions.target import Target
from autolayout.hardware.devices import Backend
from autolayout.hardware.memory import is_out_of_memory
from autolayout.interrupts import own
from autolayout.spec.arguments import HAS_NAMES, extras_of
from autolayout.spec.containers import swap_tensors, tensors_in
from autolayout.spec.reach import Binding
from autolayout.torch_private import next_node_number, write_count

Objection = Callable[[Invocation], str | None]  # Why a route must not make this call, if so.


@dataclass(frozen=True)
class CopyStep:
    name: str
    position: int  # In `Invocation.tensors`.
    order: Order


class Copies:
    """The copies of one call's arguments."""

    def __init__(self, call: Invocation, steps: tuple[CopyStep, ...]) -> None:
        self.originals = [call.tensors[step.position] for step in steps]
        self.tensors: list[Tensor] = []
        if steps:
            with layouts.counting_writes():
                for original, step in zip(self.originals, steps, strict=True):
                    self.tensors.append(layouts.copy_into(original, step.order, step.name))
                    self.tensors[-1].__dict__.update(original.__dict__)
        self.call = call.swapped(dict(zip(map(id, self.originals), self.tensors, strict=True)))
        self._before = [(write_count(copy), copy.grad_fn) for copy in self.tensors]

    def written(self) -> list[int]:
        """Which of the copies were written to."""
        pairs = enumerate(zip(self.tensors, self._before, strict=True))
        return [index for index, (copy, (writes, _)) in pairs if write_count(copy) != writes]

    def marked(self) -> str | None:
        """What the function has put on a copy, and meant for the argument."""
        for copy in self.tensors:
            if copy.requires_grad and output_graph.is_hooked(copy):
                return "it puts a hook or retain_grad on an argument"
            if copy.__dict__ and extras_of(copy):
                return "it sets an attribute of an argument"
        return None

    def write_back(self, result: Any, indices: list[int]) -> Any:
        """Make the writes to copies in the caller's tensors, and return those in their place."""
        for original, copy in zip(self.originals, self.tensors, strict=True):
            original.__dict__.update(copy.__dict__)
        for index in indices:
            copy = self.tensors[index]
            with torch.set_grad_enabled(copy.grad_fn is not self._before[index][1]):
                self.originals[index].copy_(copy)
        return swap_tensors(result, {id(self.tensors[i]): self.originals[i] for i in indices})


@dataclass(frozen=True)
class Route:
    """A way to make calls of one signature."""

    function: Function
    steps: tuple[CopyStep, ...]
    outputs: tuple[Output, ...]
    any_order: bool  # Compiled code may choose other strides at other sizes.
    objection: Objection | None = None
    wiring: Wiring | None = None  # The plain call's, where gradients are needed.
    draws: bool = False  # Its random numbers are known to be the plain call's.

    def finish(
        self, call: Invocation, copies: Copies, result: Any, outputs: list[Tensor], first_node: int
    ) -> Any:
        """Give a result the plain call's strides and graph, or raise `UnfitPlanError`."""
        fault = copies.marked()
        if self.wiring is not None and not self.steps:  # With copies, the code is the plain call's.
            fault = self.wiring.difference(outputs, first_node)
        if self.steps and results.would_lose_gaps(outputs, self.outputs):
            fault = "its result has gaps, which a copy cannot be given"
        if fault is not None:
            raise UnfitPlanError(fault)
        result = results.restore_strides(result, outputs, self.outputs, first_node)
        if self.wiring is not None:
            self.wiring.watch(tensors_in(result), call.tensors)
        return result


class GuardedRun:
    """Runs a route. If the function does what the plan did not foresee, the plan is dropped.

    The run is then undone and the plain call made. A run that cannot be undone is completed
    instead, by writing the copies back, since no effect may happen twice.
    """

    def __init__(
        self,
        route: Route,
        plain: Function,
        drop: Callable[[str, Exception | None], None],
        bindings: tuple[Binding, ...],
        backend: Backend,
        branches: bool,
        has_run: bool = False,
    ) -> None:
        self.stood_down: str | None = None  # Why the last call was the plain one, if it was.
        self._route = route
        self._plain = plain
        self._drop = drop
        self._bindings = bindings
        self._backend = backend
        self._branches = branches
        # The path through a function whose values do not steer it is fixed by the signature.
        self._may_stray = branches or not has_run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        route, call = self._route, Invocation(args, kwargs)
        self.stood_down = objection = route.objection and route.objection(call)
        if objection:
            return call.apply(self._plain)
        first_node = next_node_number()
        copies = Copies(call, route.steps)
        writes = [write_count(tensor) for tensor in call.tensors]
        rng = rng_states(self._backend)
        snapshot = None
        if self._may_stray:
            snapshot = Snapshot(self._bindings, copies.call, True, copies.tensors)
        try:
            result = copies.call.apply(route.function)
        except own(Exception) as error:
            if not self._undo(call, writes, snapshot, rng):
                copies.write_back(None, copies.written())
                raise
            failure = error
        else:
            outputs = tensors_in(result)
            shares = results.sharing(outputs, call.tensors, copies.tensors)
            misfit = results.misfit(outputs, shares, route.outputs, route.any_order)
            written = copies.written()
            wrote = written or (route.steps and writes != [write_count(t) for t in call.tensors])
            fault = "it writes to an argument for some inputs" if wrote else misfit
            fault = fault or (self._strayed(snapshot, rng) if route.steps else None)
            if fault is None:
                try:
                    result = route.finish(call, copies, result, outputs, first_node)
                except UnfitPlanError as error:
                    fault = misfit = str(error)
                else:
                    self._may_stray = self._branches
                    return result
            self._drop(fault, None)
            # Where other effects could have gone unseen, only a result from copies that has the
            # wrong form is worth the risk of running again.
            sees_all = snapshot is not None and not snapshot.is_blind()
            if (sees_all or (misfit and route.steps)) and self._undo(call, writes, snapshot, rng):
                return call.apply(self._plain)
            if misfit is None:
                with contextlib.suppress(UnfitPlanError):
                    result = results.restore_strides(result, outputs, route.outputs, first_node)
            return copies.write_back(result, written)
        del copies, snapshot
        try:
            result = call.apply(self._plain)  # If the fault is the function's, this raises it.
            if not is_out_of_memory(failure):
                self._drop(f"it failed for some inputs ({summary(failure)})", failure)
            return result
        finally:
            del failure  # Its traceback holds this frame, and so the caller's tensors.

    def _strayed(self, snapshot: Snapshot | None, rng: dict[Backend, Tensor]) -> str | None:
        """What the function did that it would have done otherwise without the copies."""
        if snapshot is not None and snapshot.change(arguments_only=True):
            return "it changes an argument for some inputs"
        if self._route.draws:
            return None
        still = all(torch.equal(backend.rng_state(), state) for backend, state in rng.items())
        return None if still or not is_only_worker() else "it draws random numbers for some inputs"

    @staticmethod
    def _undo(
        call: Invocation, writes: list[int], snapshot: Snapshot | None, rng: dict[Backend, Tensor]
    ) -> bool:
        if snapshot is not None:
            undone = snapshot.undo()
        else:
            undone = writes == [write_count(tensor) for tensor in call.tensors]
        if undone:
            for backend, state in rng.items():
                backend.set_rng_state(state)
        return undone


def copy_objection(
    target: Target, study: Study, steps: tuple[CopyStep, ...], branches: bool, draws_for: str | None
) -> Objection:
    """Objects to a call in which the function could tell the copies from the arguments."""
    bindings = target.survey.bindings

    def objection(call: Invocation) -> str | None:
        for tensor in call.tensors:
            if (tensor.__dict__ or HAS_NAMES) and (extras := extras_of(tensor)):
                return f"an argument has {extras}"
        if draws_for and draws_for != study.values.digest(target.in_order(call)):
            return "a Python value has changed, and with it perhaps where random numbers are drawn"
        copied = [call.tensors[step.position] for step in steps]
        if study.wiring is not None and any(tensor.is_inference() for tensor in copied):
            return "backward could save the copy of an inference tensor, but not the tensor"
        return study.telling.objection(call, copied, bindings, branches)

    return objection


def copy_steps(
    call: Invocation, named: dict[str, Tensor], copies: dict[str, Order]
) -> tuple[CopyStep, ...]:
    """Find the tensors that a recipe names."""
    positions = {id(tensor): index for index, tensor in enumerate(call.tensors)}
    for name, order in copies.items():
        if name not in named or named[name].dim() != len(order):
            raise UnfitPlanError("it copies an argument that this call does not have")
    return tuple(
        CopyStep(name, positions[id(named[name])], order) for name, order in copies.items()
    )
