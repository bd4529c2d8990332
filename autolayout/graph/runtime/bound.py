"""A graph that is bound to one exact shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.graph.runtime.emission import NUMBER, Emitted
from autolayout.hardware.devices import CPU
from autolayout.program.operations import Kernel, Launch, Row
from autolayout.program.program import Role
from autolayout.support.lazy import lazy
from autolayout.support.strides import span_of
from autolayout.support.tables import picker
from autolayout.targets.runner import Keep, Runner
from autolayout.torch_api.dispatcher import without_autocast
from autolayout.torch_api.tensors import address_to_read, empty_on_host


class BoundGraph:
    """Takes the arguments of a graph, and returns its outputs. Raises `DeclinedError`."""

    def __init__(
        self,
        emitted: Emitted,
        keep: Keep,
        recycles: bool,
        convolves_by_library: bool,
        written: tuple[int, ...],
        device: torch.device,
    ) -> None:
        self._convolves_by_library = convolves_by_library
        self.program, outputs, self._numbers, self.methods = emitted
        self._pick_outputs, self._written = outputs is not None and picker(outputs), written
        empty = empty_on_host if device == CPU else None
        self._runner = Runner(self.program, device, keep, recycles=recycles, empty=empty)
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
        if self._written:
            self._prepare_writes(args)
        if self.calls_torch:
            with without_autocast():
                made = self._runner(args)
        else:
            made = self._runner(args)
        if len(self.program.results) == 1:
            made = (made,)
        if self._pick_outputs:
            return tuple(self._pick_outputs([*args, *made, *self._numbers]))
        return made

    def _prepare_writes(self, args: Sequence[Any]) -> None:
        """No guard tells whether two tensors overlap. `data_ptr` gives a lazy clone its memory."""
        tensors, spans, count = *self._extents, len(self._written)
        given = tensors(args)
        addresses = [*map(Tensor.data_ptr, given[:count]), *map(address_to_read, given[count:])]
        ends = (starts := np.array(addresses)) + spans
        if np.count_nonzero((starts[:count, None] < ends) & (starts < ends[:count, None])) > count:
            raise DeclinedError("it writes to memory that another input has too")
        torch.autograd.graph.increment_version(given[:count])

    @lazy
    def _extents(self) -> tuple[Any, Any]:
        """What picks the tensors among the arguments, the written ones first, and their bytes."""
        buffers = self.program.buffers
        inputs = [at for at, x in enumerate(buffers) if x.role is Role.INPUT and x != NUMBER]
        places = list(dict.fromkeys((*self._written, *inputs)))
        spans = [
            span_of(buffers[at].shape, buffers[at].strides) * buffers[at].dtype.itemsize
            for at in places
        ]
        return picker(places), np.array(spans)
