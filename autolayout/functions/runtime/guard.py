"""A plan other than the plain call, as it runs: copy, call, guard, restore the strides."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autolayout.engine.plan import NATIVE, Cause, Decision
from autolayout.engine.spec.containers import tensors_in
from autolayout.errors import UnfitPlanError, summary
from autolayout.functions.effects import draws
from autolayout.functions.effects.output_graph import OutputGraph
from autolayout.functions.effects.path import Path, Stopped
from autolayout.functions.effects.probe import Probe
from autolayout.functions.effects.sandbox import buffers_among
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.recipe import Output
from autolayout.functions.runtime.copies import Copies, CopyStep
from autolayout.functions.runtime.outputs import (
    misfit_of,
    other_form,
    restore_strides,
    sharing,
    would_lose_gaps,
)
from autolayout.hardware.devices import Backend
from autolayout.hardware.memory import is_out_of_memory
from autolayout.support.interrupts import own
from autolayout.torch_api.tensors import next_node_number, write_count

_MAX_VAIN_LOOKS = 3  # The first calls of a process may differ by a one-time set-up.

Obstacle = Callable[[Invocation], str | None]  # Why a route must not make this call, if so.
Drop = Callable[[str, Exception | None], None]  # Takes a plan away, for a reason.


@dataclass(frozen=True)
class Route:
    """A way to make calls of one signature."""

    function: Function
    steps: tuple[CopyStep, ...] = ()
    obstacle: Obstacle | None = None
    # On copies: where it has no effect. There is none if a run cannot be stopped.
    path: Path | None = None
    any_order: bool = False  # Compiled code may choose other strides at other sizes.
    outputs: tuple[Output, ...] = ()
    graph: OutputGraph | None = None  # The plain call's, where gradients are needed.

    def start(self, copies: Copies) -> Any:
        """Call the function. Raises `Stopped` before it leaves its path, or draws on it."""
        run = functools.partial(copies.call.apply, self.function)
        if self.path is None:
            return run()
        return draws.handling(_refuse_draw, functools.partial(self.path.keeping_to, run))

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


def _refuse_draw(*_: Any) -> None:
    raise Stopped


class GuardedRun:
    """Runs a route. If the function does what the plan did not foresee, the plan is dropped.

    Nothing is undone. A run that is known to have had no effect gives way to the plain call. Any
    other is completed, by writing the copies back, since no effect may happen twice.
    """

    def __init__(
        self,
        route: Route,
        plain: Function,
        drop: Drop,
        backend: Backend,
        may_repeat: Callable[[Exception | None], bool],
        require_fit: Callable[[Invocation], None] = lambda call: None,
    ) -> None:
        """`may_repeat` says whether a run without a path, ending in an error or in none, had no
        effect in Python. `require_fit` raises for a plain call beyond the memory limit.
        """
        self.stood_down: str | None = None  # Why the last call was the plain one, if it was.
        self.dropped: str | None = None  # Why it dropped its plan, if it did.
        self._route = route
        self._function = plain
        self._on_drop = drop
        self._backend = backend
        self._may_repeat = may_repeat
        self._require_fit = require_fit
        self._vain_looks = 0  # At other paths, in a row.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        route, call = self._route, Invocation(args, kwargs)
        self.stood_down = obstacle = route.obstacle and route.obstacle(call)
        if obstacle:
            return self._plain(call)
        first_node = next_node_number()
        copies = Copies(call, route.steps)
        held = call.tensors if route.path else [*call.tensors, *buffers_among(call)]
        writes = list(map(write_count, held))

        def may_repeat(error: Exception | None) -> bool:
            is_unwritten = writes == list(map(write_count, held))
            return is_unwritten and (route.path is not None or self._may_repeat(error))

        failure = None
        try:
            result = route.start(copies)
        except Stopped:
            if route.path is None:  # It is meant for an enclosing call.
                raise
        except own(Exception) as error:
            if not may_repeat(error):
                copies.write_back(None, copies.written())
                raise
            failure = error
        else:
            self._vain_looks = 0
            has_written = writes[: len(call.tensors)] != list(map(write_count, call.tensors))
            result, fault = self._finished(call, copies, result, first_node, has_written)
            if fault is None:
                return result
            self._drop(fault, None)
            if may_repeat(None):
                return self._plain(call)
            return copies.write_back(result, copies.written())
        del copies
        if failure is None:
            return self._on_new_path(call)
        try:
            result = self._plain(call)  # If the fault is the function's, this raises it.
            if not is_out_of_memory(failure):
                self._drop(f"it failed for some inputs ({summary(failure)})", failure)
            return result
        finally:
            del failure  # Its traceback holds this frame, and so the caller's tensors.

    def _finished(
        self, call: Invocation, copies: Copies, result: Any, first_node: int, has_written: bool
    ) -> tuple[Any, str | None]:
        """The result, as close to the plain call's as it can be made, and what the plan missed."""
        route, outputs = self._route, tensors_in(result)
        shares = sharing(outputs, call.tensors, copies.tensors)
        misfit = misfit_of(outputs, shares, route.outputs, route.any_order)
        if copies.written() or (route.steps and has_written):
            if misfit is None:
                with contextlib.suppress(UnfitPlanError):
                    result = restore_strides(result, outputs, route.outputs, first_node)
            return result, "it writes to an argument for some inputs"
        if misfit is not None:
            return result, misfit
        try:
            return route.finish(call, copies, result, outputs, first_node), None
        except UnfitPlanError as error:
            return result, str(error)

    def _plain(self, call: Invocation) -> Any:
        self._require_fit(call)
        return call.apply(self._function)

    def _on_new_path(self, call: Invocation) -> Any:
        """Make the plain call under the probe. Later calls may take its path, if the plan suits."""
        self._require_fit(call)
        probe, route = Probe(self._function, call, self._backend), self._route
        result, findings = probe.run(self._function), probe.findings
        self.stood_down = "it took a path that had not been checked"
        fault = None
        if not findings.may_be_set_up:
            fault = findings.effect
            if findings.has_state:
                fault = fault or "it draws random numbers or updates buffers for some inputs"
            fault = fault or findings.layout_matters
            if findings.is_fragile or findings.delicate:
                fault = fault or "it takes a path that is not known to suit copies"
            fault = fault or other_form(tensors_in(result), route.outputs)
            if fault is None and route.path is not None and route.path.extend(findings.path):
                return result
        self._vain_looks += 1
        if fault or self._vain_looks >= _MAX_VAIN_LOOKS:
            self._drop(fault or findings.effect or "it takes another path on copies", None)
        return result

    def _drop(self, reason: str, error: Exception | None) -> None:
        self.dropped = reason
        self._on_drop(reason, error)


def after_drop(reason: str) -> Decision:
    """What takes the place of a plan that was dropped."""
    return Decision(NATIVE, f"its plan was dropped, since {reason}", cause=Cause.LEFT_ALONE)
