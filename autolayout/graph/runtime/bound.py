"""A graph that is bound to one exact shape."""

from collections.abc import Sequence
from typing import Any

from autolayout.graph.runtime.emission import Emitted
from autolayout.hardware.devices import CPU
from autolayout.program.operations import Kernel, Launch, Row
from autolayout.targets.runner import Keep, Runner
from autolayout.torch_api.dispatcher import without_autocast
from autolayout.torch_api.tensors import empty_on_host


class BoundGraph:
    """Takes the arguments of a graph, and returns its outputs. Raises `DeclinedError`."""

    def __init__(
        self, emitted: Emitted, keep: Keep, recycles: bool, convolves_by_library: bool
    ) -> None:
        self._convolves_by_library = convolves_by_library
        self.program, self._outputs, self.methods = emitted
        self._runner = Runner(self.program, CPU, keep, recycles=recycles, empty=empty_on_host)
        self.calls_torch = any(type(x) not in (Launch, Row) for x in self.program.operations)

    @property
    def is_slow_to_start(self) -> bool:
        """Whether its first run is still to come, and would take longer than the plain call.

        oneDNN compiles each convolution for its sizes, and for longer with the channels last.
        """
        return self._convolves_by_library and not self._runner.has_run

    def kernels(self) -> frozenset[Kernel]:
        return frozenset(self._runner.kernels())

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        if self.calls_torch:
            with without_autocast():
                made = self._runner(args)
        else:
            made = self._runner(args)
        if len(self.program.results) == 1:
            made = (made,)
        if self._outputs is None:
            return made
        return tuple([value if at is None else made[at] for at, value in self._outputs])
