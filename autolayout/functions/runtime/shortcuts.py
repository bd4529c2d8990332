"""The short way to a graph's program, for a call with a whole capture and a planned bucket.

It checks the capture's guards, and makes no signature: the guards cover all that the result
depends on. Any other call takes the long way, which may then open this one for its bucket.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch

from autolayout.capture.outcome import observers
from autolayout.errors import ClosedError, DeclinedError, UnfitPlanError
from autolayout.settings import Settings, current
from autolayout.support.tables import BoundedTable
from autolayout.torch_api.cover import Cover
from autolayout.torch_api.dispatcher import onednn_enabled
from autolayout.torch_api.dynamo import has_usual_stance
from autolayout.torch_api.profiling import profiler_enabled

if TYPE_CHECKING:
    from autolayout.capture.wholes import Linked
    from autolayout.graph.backend import Bucket, Captured
    from autolayout.graph.runtime.bound import BoundGraph

MISSED: Any = object()

_MAX_SHORTCUTS, _MAX_BUCKETS, _MAX_SHAPES = 16, 512, 256


@dataclass(eq=False, slots=True)
class _Permit:
    bucket: "Bucket"
    uses: float  # Then a provisional plan is looked at again.


class _Shortcut:
    """For one capture, under some settings."""

    def __init__(self, linked: "Linked", settings: Settings, cover: Cover) -> None:
        from autolayout.targets.weights import refusals

        self.linked, self.settings, self.onednn = linked, settings, onednn_enabled()
        self.permits: BoundedTable[_Permit] = BoundedTable(_MAX_BUCKETS)
        self._captured: Captured = linked.graph
        self._cover, self._refusals = cover, refusals
        self._programs: BoundedTable[tuple[_Permit, BoundGraph]] = BoundedTable(_MAX_SHAPES)
        graph = self._captured.graph
        assert graph is not None
        self.run, self.growth = linked.with_graph(self._graph), graph.growth
        if (growth := graph.growth) is not None:
            growing = linked.with_graph(lambda *inputs: self._graph(*growth.extended(inputs)))
            self.run = functools.partial(growth.sharing, growing) if linked.is_step else growing
        self._sizes_in: Callable[[Sequence[Any]], Any] = (
            itemgetter(*graph.symbols.values()) if graph.symbols else len
        )
        self._sets_grad_mode = torch.is_grad_enabled() or graph.grad_after is not None

    def _graph(self, *inputs: Any) -> Any:
        if (known := self._programs.get(self._sizes_in(inputs))) is None:
            known = self._bind(inputs)
            if known[1].is_slow_to_start:  # These sizes may never come again.
                return self.linked.leaving_blocks(self._captured.as_captured)(*inputs)
        permit, program = known
        permit.uses -= 1
        if permit.uses < 0 or (self._refusals and self._has_lost_a_copy(permit.bucket, inputs)):
            self._close(permit, inputs)
        if program.calls_torch or self._sets_grad_mode:
            result = self._cover.run(lambda: self._captured.by_program(program, inputs))
            if result is not None:
                return result
        else:
            try:
                return program(inputs)
            except DeclinedError:
                pass
        return self.linked.leaving_blocks(self._captured.after_decline)(inputs, self._cover)

    def _bind(self, inputs: Sequence[Any]) -> tuple[_Permit, "BoundGraph"]:
        permit = self.permits.get(self._captured.layouts(inputs))
        try:
            program = permit.bucket.program(inputs) if permit else None
        except UnfitPlanError:
            program = None
        if permit is None or program is None:
            raise ClosedError
        return self._programs.remember(self._sizes_in(inputs), (permit, program))

    def _has_lost_a_copy(self, bucket: "Bucket", inputs: Sequence[Any]) -> bool:
        return self._captured.steady(inputs, bucket.policy) != bucket.steady

    def _close(self, permit: _Permit, inputs: Sequence[Any]) -> None:
        permit.uses = 0
        if permit.bucket.uses < math.inf:
            permit.bucket.uses = 0
        self._programs.pop(self._sizes_in(inputs), None)
        if self.permits.get(layouts := self._captured.layouts(inputs)) is permit:
            self.permits.pop(layouts, None)
        raise ClosedError


class Shortcuts:
    """Those of one dispatched function, the last one used first."""

    def __init__(self) -> None:
        self.open: list[_Shortcut] = []

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of the call, or else `MISSED`."""
        if observers or profiler_enabled() or not has_usual_stance():
            return self._without_room(args, kwargs)
        settings, onednn = current(), onednn_enabled()
        for each in (shortcuts := self.open):
            is_for_now = each.settings is settings and each.onednn is onednn
            if is_for_now and (linked := each.linked).fits(linked.captured, args, kwargs):
                if each is not shortcuts[0]:
                    self.open = [each, *(x for x in shortcuts if x is not each)]
                try:
                    return each.run(*args, **kwargs)
                except ClosedError:
                    return MISSED
        return self._without_room(args, kwargs)

    def _without_room(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Code that no capture has seen may count on the plain strides of a cache."""
        for each in self.open:
            if each.growth and each.linked.is_step:
                each.growth.drop_room(each.linked.inputs(args, kwargs))
        return MISSED

    def permit(self, linked: "Linked", inputs: Sequence[Any], cover: Cover, uses: float) -> bool:
        """After a call has taken the long way, open this one if its bucket has a program."""
        captured, settings = linked.graph, current()
        bucket = captured.bucket_of(inputs, cover, settings)
        if not (bucket and bucket.binder and captured.has_all_copies(bucket)):
            return False
        if captured.restricted is not None or (uses := min(uses, bucket.uses)) < 1:
            return False
        terms = linked, settings, onednn_enabled()
        found = next((x for x in self.open if (x.linked, x.settings, x.onednn) == terms), None)
        if found is None:
            found = _Shortcut(linked, settings, cover)
            self.open = [found, *self.open][:_MAX_SHORTCUTS]
        found.permits.remember(captured.layouts(inputs), _Permit(bucket, uses))
        return True
