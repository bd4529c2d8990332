"""A plan other than the plain call, as it runs: copy, call, guard, restore the strides."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autolayout.errors import UnfitPlanError, summary
from autolayout.functions.effects.output_graph import OutputGraph
from autolayout.functions.effects.snapshot import Snapshot, is_only_worker, restore_rng, rng_states
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.recipe import Output
from autolayout.functions.runtime.copies import Copies, CopyStep
from autolayout.functions.runtime.outputs import (
    misfit_of,
    restore_strides,
    sharing,
    would_lose_gaps,
)
from autolayout.hardware.devices import Backend
from autolayout.hardware.memory import is_out_of_memory
from autolayout.interrupts import own
from autolayout.plan import LEFT_ALONE, NATIVE, Decision
from autolayout.spec.containers import tensors_in
from autolayout.spec.reach import Binding
from autolayout.torch_private import next_node_number, write_count

Obstacle = Callable[[Invocation], str | None]  # Why a route must not make this call, if so.
Drop = Callable[[str, Exception | None], None]  # Takes a plan away, for a reason.


@dataclass(frozen=True)
class Route:
    """A way to make calls of one signature."""

    function: Function
    steps: tuple[CopyStep, ...] = ()
    obstacle: Obstacle | None = None
    draws: bool = False  # Its random numbers are known to be the plain call's.
    any_order: bool = False  # Compiled code may choose other strides at other sizes.
    outputs: tuple[Output, ...] = ()
    graph: OutputGraph | None = None  # The plain call's, where gradients are needed.

    def finish(
        self, call: Invocation, copies: Copies, result: Any, outputs: list[Tensor], first_node: int
    ) -> Any:
        """Give a result the plain call's strides and graph, or raise `UnfitPlanError`."""
        fault = copies.marked()
        if self.graph is not None and not self.steps:  # With copies, the code is the plain call's.
            fault = self.graph.difference(outputs, first_node)
        if self.steps and would_lose_gaps(outputs, self.outputs):
            fault = "its result has gaps, which a copy cannot be given"
        if fault is not None:
            raise UnfitPlanError(fault)
        result = restore_strides(result, outputs, self.outputs, first_node)
        if self.graph is not None:
            self.graph.watch(tensors_in(result), call.tensors)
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
        drop: Drop,
        bindings: tuple[Binding, ...],
        backend: Backend,
        branches: bool,
        has_run: bool = False,
    ) -> None:
        self.stood_down: str | None = None  # Why the last call was the plain one, if it was.
        self.dropped: str | None = None  # Why it dropped its plan, if it did.
        self._route = route
        self._plain = plain
        self._on_drop = drop
        self._bindings = bindings
        self._backend = backend
        self._branches = branches
        # The path through a function whose values do not steer it is fixed by the signature.
        self._may_stray = branches or not has_run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        route, call = self._route, Invocation(args, kwargs)
        self.stood_down = obstacle = route.obstacle and route.obstacle(call)
        if obstacle:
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
            shares = sharing(outputs, call.tensors, copies.tensors)
            misfit = misfit_of(outputs, shares, route.outputs, route.any_order)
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
                    result = restore_strides(result, outputs, route.outputs, first_node)
            return copies.write_back(result, written)
        del copies, snapshot
        try:
            result = call.apply(self._plain)  # If the fault is the function's, this raises it.
            if not is_out_of_memory(failure):
                self._drop(f"it failed for some inputs ({summary(failure)})", failure)
            return result
        finally:
            del failure  # Its traceback holds this frame, and so the caller's tensors.

    def _drop(self, reason: str, error: Exception | None) -> None:
        self.dropped = reason
        self._on_drop(reason, error)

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
            restore_rng(rng)
        return undone


def after_drop(reason: str) -> Decision:
    """What takes the place of a plan that was dropped."""
    return Decision(NATIVE, f"{LEFT_ALONE}its plan was dropped, since {reason}")
