"""A function's captures as they run: a whole one if that fits, and else those under Dynamo."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from autolayout.capture.outcome import Outcome, lost_in_fork, obstacle, tell
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.runtime.shortcuts import MISSED, Shortcuts
from autolayout.support.lazy import lazy
from autolayout.torch_api.cover import Cover
from autolayout.torch_api.features import CAPTURES

if TYPE_CHECKING:
    from autolayout.capture.capture import Capture
    from autolayout.capture.wholes import Linked

Args = tuple[Any, ...]
Keywords = dict[str, Any]


def capturing_obstacle() -> str | None:
    """Why this process can make no capture, if so. It imports Dynamo."""
    return lost_in_fork() or CAPTURES.obstacle()


class Captures:
    def __init__(
        self,
        function: Function,
        key: Hashable,
        limit: int | None,
        has_weights: bool,
        is_step: bool = False,
    ) -> None:
        """`key` is the same in each process. `limit` is that of a capture's operators."""
        from autolayout.capture.wholes import Wholes  # Other plans need no graphs.
        from autolayout.targets.shelf import Shelf

        self._shelf, self._limit = Shelf(key), limit
        self._has_weights = has_weights
        self._wholes = Wholes(function, self._shelf, is_step)

    def steps(self) -> int:
        return sum(linked.runs for linked in self._wholes.linked)

    def has_whole(self, call: Invocation) -> bool:
        return self._whole(call.args, call.kwargs) is not None

    def _whole(self, args: Args, kwargs: Keywords) -> "Linked | None":
        """Once Dynamo runs, it looks for a saved one only before it would capture."""
        found = self._wholes.find(args, kwargs)
        return found if found or "_capture" in vars(self) else self._wholes.load(args, kwargs)

    @lazy
    def _capture(self) -> "Capture":
        from autolayout.capture.capture import Capture
        from autolayout.graph.backend import dispatched_backend

        backend = functools.partial(dispatched_backend, is_step=self._wholes.is_step)
        return Capture(self._wholes.function, backend, wholes=self._wholes)

    def call(
        self, spec: Hashable, args: Args, kwargs: Keywords, after: Callable[["Linked", Args], None]
    ) -> Any:
        """`after` is told of a whole capture and its graph's inputs, once the graph has run."""
        if reason := obstacle():
            return self._plain(reason, args, kwargs)
        if (linked := self._whole(args, kwargs)) is None:
            if reason := capturing_obstacle():
                return self._plain(reason, args, kwargs)
            from autolayout.capture.capture import Terms, WholeFitsError

            try:
                terms = Terms(spec, self._limit, opens_floats=not self._has_weights)
                return self._capture.call(terms, args, kwargs)
            except WholeFitsError:
                linked = self._wholes.find(args, kwargs)
            if linked is None:
                return self._plain("its state keeps changing", args, kwargs)
        return self._by_whole(linked, args, kwargs, after)

    @staticmethod
    def _by_whole(
        linked: "Linked", args: Args, kwargs: Keywords, after: Callable[["Linked", Args], None]
    ) -> Any:
        def graph(*inputs: Any) -> Any:
            result = linked.leaving_blocks(linked.graph)(*inputs)
            after(linked, inputs)
            return result

        result = linked.with_graph(graph)(*args, **kwargs)
        tell(Outcome(graphs=1, why_unsaved=linked.why_unsaved))
        return result

    def _plain(self, reason: str, args: Args, kwargs: Keywords) -> Any:
        result = self._wholes.function(*args, **kwargs)
        tell(Outcome(refusals={reason: None}))
        return result


class GraphRun:
    """Makes the calls of one spec. It has shortcuts of its own until it is given its function's."""

    def __init__(self, call: Callable[[Args, Keywords, Any], Any], cover: Cover) -> None:
        """`call` is that of `Captures`, with its spec."""
        from autolayout.operators.interception import covered

        self._cover = cover
        self._shortcuts: Shortcuts | None = Shortcuts()
        self._permit = _permitting(self._shortcuts, cover, math.inf, lambda: None)
        self._long_way = covered(call, cover)

    def share(self, shortcuts: Shortcuts, uses: float, on_permit: Callable[[], object]) -> None:
        """From now on the caller tries `shortcuts` first. Each permit lasts for so many `uses`."""
        self._shortcuts, self._permit = None, _permitting(shortcuts, self._cover, uses, on_permit)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._shortcuts and (result := self._shortcuts.call(args, kwargs)) is not MISSED:
            return result
        return self._long_way(args, kwargs, self._permit)


def _permitting(
    shortcuts: Shortcuts, cover: Cover, uses: float, on_permit: Callable[[], object]
) -> Callable[["Linked", Args], None]:
    def permit(linked: "Linked", inputs: Args) -> None:
        if shortcuts.permit(linked, inputs, cover, uses):
            on_permit()

    return permit
