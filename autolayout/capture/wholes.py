"""Captures of a whole call. They run without Dynamo, and are saved for later processes."""

import dis
import functools
import importlib
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from autolayout.capture.guard_list import Fits, GuardList
from autolayout.capture.likeness import address_of, at_address
from autolayout.errors import ClosedError, PlainStepError, PlanMissError, summary, warn_once
from autolayout.settings import current
from autolayout.support.interrupts import own, suppress
from autolayout.targets.shelf import Shelf
from autolayout.torch_api.dynamo import STAND_INS, is_dynamos_own, is_graph_name, is_resumption
from autolayout.torch_api.state import keeper_of_state

Function = Callable[..., Any]

_MAX_WHOLES = 64


class _DynamosModule:
    """It is imported only if the code uses a member that has no stand-in."""

    def __init__(self, name: str) -> None:
        self._name = name
        vars(self).update(STAND_INS)

    def __getattr__(self, member: str) -> Any:
        return getattr(importlib.import_module(self._name), member)


@dataclass
class Frame:
    """Dynamo's code for a call: it fetches the graph's inputs, runs it, and builds the result."""

    code: CodeType  # Its only free variable is the captured function.
    graph_name: str
    variables: dict[str, Any]  # Its other globals.

    @classmethod
    def of(cls, code: CodeType, variables: dict[str, Any]) -> "Frame | None":
        """None unless it has one graph, and no break."""
        names = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
        graphs = list(filter(is_graph_name, names))
        if len(graphs) != 1 or any(map(is_resumption, names)):
            return None
        return cls(
            code, graphs[0], {x: variables[x] for x in (names & variables.keys()) - {*graphs}}
        )

    def function(self, captured: Function, graph: Function) -> Function:
        names = {"__builtins__": __builtins__, "__name__": __name__, self.graph_name: graph}
        for name, value in self.variables.items():
            is_dynamos = type(value) is ModuleType and is_dynamos_own(value.__name__)
            names[name] = _DynamosModule(value.__name__) if is_dynamos else value
        return FunctionType(self.code, names, None, None, (CellType(captured),))

    def __getstate__(self) -> dict[str, Any]:
        addresses = {name: address_of(value) for name, value in self.variables.items()}
        if None in addresses.values():
            raise ValueError("its result has a part that cannot be found by name")
        return vars(self) | {"variables": addresses}

    def find_variables(self) -> None:
        """Once it is loaded, and its guards have passed."""
        self.variables = {
            name: ModuleType(x[0]) if is_dynamos_own(x[0]) and len(x) == 1 else at_address(x)
            for name, x in self.variables.items()
        }


@dataclass
class Whole:
    """What is saved of one capture."""

    guards: GuardList
    frame: Frame
    graph: Any  # What the backend has made. It has a method `keep_on`.
    switches_modes: bool  # It enters `no_grad` or `autocast`.
    name: str = field(default_factory=lambda: uuid.uuid4().hex)


class Linked:
    """A whole capture with this process's objects."""

    def __init__(self, whole: Whole, captured: Function, fits: Fits, is_step: bool) -> None:
        self.graph, self.captured, self.fits = whole.graph, captured, fits
        self.is_step, self.runs = is_step, 0  # Only a step counts them.
        self.fixed_shapes = whole.guards.tensors.fixed_shapes()
        self.why_unsaved: str | None = None
        self._frame = whole.frame
        self.leaving_blocks = leaving_blocks if whole.switches_modes else lambda function: function

    def with_graph(self, graph: Function) -> Function:
        """The call, with another function in the place of its graph."""
        if self.is_step:
            return functools.partial(self._step, graph)
        return self._frame.function(self.captured, graph)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """What the frame would give its graph, though the guards may fail. It may find nothing."""
        found: list[Any] = []

        def note(*inputs: Any) -> None:
            found.extend(inputs)
            raise ClosedError

        with suppress(Exception):
            self._frame.function(self.captured, note)(*args, **kwargs)
        return found

    def _step(self, graph: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The frame has all the effects after the graph. An interrupt does not cut those short.

        After an error in the graph, the plain call raises it again, with the effects up to there.
        """
        made: list[Any] = []
        self.runs += 1

        def once(*inputs: Any) -> Any:
            if not made:
                made.append(graph(*inputs))
            return made[0]

        frame = self._frame.function(self.captured, once)
        try:
            return frame(*args, **kwargs)
        except PlainStepError:
            cause = None
        except own(Exception) as error:
            is_ours = isinstance(error, PlanMissError | ClosedError)
            if made or is_ours or not self.graph.may_start_again:
                raise
            cause = summary(error)
        except BaseException:
            if made:
                frame(*args, **kwargs)
            raise
        result = self.captured(*args, **kwargs)
        if cause:
            warn_once(("step", cause), f"a step ran as it is, since its graph failed ({cause})")
        return result


class Wholes:
    """Those of one function, the last one used first."""

    def __init__(self, function: Function, shelf: Shelf, is_step: bool) -> None:
        self.function, self._shelf, self.is_step = function, shelf, is_step
        self.linked: list[Linked] = []
        self._unlinked: list[Whole] = []
        self._lock = threading.RLock()

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Linked | None:
        for each in (linked := self.linked):
            if each.fits(self.function, args, kwargs):
                if each is not linked[0]:
                    self._put_first(each)
                return each
        return None

    def load(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Linked | None:
        """One that another process has saved, if it fits this call."""
        if not self._lock.acquire(timeout=1):  # A fork may have inherited it.
            return None
        try:
            return self.find(args, kwargs) or next(self._link(args, kwargs), None)
        finally:
            self._lock.release()

    def _link(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Linked]:
        for whole in self._saved():
            if fits := whole.guards.linked(self.function, args, kwargs):
                self._unlinked = [x for x in self._unlinked if x is not whole]
                whole.frame.find_variables()
                whole.graph.keep_on(self._shelf.below(whole.name))
                yield self._put_first(Linked(whole, self.function, fits, self.is_step))

    def _saved(self) -> Iterator[Whole]:
        yield from self._unlinked
        for whole in self._shelf.take_new():
            self._unlinked = [*self._unlinked, whole]
            yield whole

    def has_other_shapes(self, shape: tuple[int, ...]) -> bool:
        """Whether a capture that is known was fixed to other sides of an image than these."""
        known = [x for each in self.linked for x in each.fixed_shapes]
        known += [x for each in self._unlinked for x in each.guards.tensors.fixed_shapes()]
        return any(len(x) == len(shape) and x[1] == shape[1] and x[2:] != shape[2:] for x in known)

    def add(self, whole: Whole, fits: Fits, why_unsaved: str | None) -> str | None:
        """One that was just made. It is saved, or else this returns the reason."""
        linked = Linked(whole, self.function, fits, self.is_step)
        if current().stores and not (why_unsaved := why_unsaved or self._shelf.put(whole)):
            whole.graph.keep_on(self._shelf.below(whole.name))
        linked.why_unsaved = why_unsaved
        return self._put_first(linked).why_unsaved

    def _put_first(self, first: Linked) -> Linked:
        self.linked = [first, *(x for x in self.linked if x is not first)][:_MAX_WHOLES]
        return first


def leaving_blocks(function: Function) -> Function:
    """A graph that raises inside `no_grad` or `autocast` would never reach the block's end."""

    def run(*args: Any) -> Any:
        restore = keeper_of_state()
        try:
            return function(*args)
        except BaseException:
            restore()
            raise

    return run
