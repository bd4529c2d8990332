"""Generators and buffers of their own for trial runs, so that nothing has to be put back."""

from collections.abc import Callable, Container
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor, nn

from autolayout.engine.spec.looking import modules_in
from autolayout.functions.effects import draws
from autolayout.functions.invocation import Invocation
from autolayout.functions.runtime.copies import memory_of, overwrite
from autolayout.support.strides import is_dense_in, memory_order
from autolayout.torch_api.modules import module_parts, module_with_parts
from autolayout.torch_api.tensors import set_write_count, storage_id, write_count

T = TypeVar("T")


class Sandbox:
    """Stands in twins for the modules among a call's arguments, with copies of their buffers.

    A twin shares everything else with its module. A module that the function finds by another way,
    such as its closure, cannot be replaced. A thread that is alone may `borrow` its buffers.
    """

    def __init__(self, call: Invocation, storages: Container[int] | None = None) -> None:
        """Only the buffers in `storages` are copied; by default all."""
        self._wanted = storages
        self._copies: dict[int, Tensor] = {}  # By the `id` of the buffer.
        self.origins: dict[int, int] = {}  # By the storage of a copy, that of its buffer.
        self._twins: dict[int, nn.Module] = {}
        self._generators: dict[tuple[torch.device, bool], Generator] = {}
        for module in modules_among(call):
            self._twin(module)
        self.buffers = list(self._copies.values())
        self._initial = [memory_of(buffer).clone() for buffer in self.buffers]
        self.borrowed: list[tuple[Tensor, Tensor, int]] = []  # With their values and write counts.

    def inside(self, call: Invocation) -> Invocation:
        """The call on the twins."""
        if not self._copies:
            return call
        args = tuple([self._twins.get(id(value), value) for value in call.args])
        return Invocation(args, {k: self._twins.get(id(v), v) for k, v in call.kwargs.items()})

    def drawing(self, work: Callable[[], T]) -> T:
        """Do `work` with the sandbox's own generators."""
        return draws.handling(lambda _, *given: self.generator(*given), work)

    def generator(self, device: torch.device, given: Generator | None) -> Generator:
        """One stands for a device's default generator, and one for all others."""
        if any(given is each for each in self._generators.values()):
            return given  # type: ignore[return-value]
        if (key := (device, given is None)) not in self._generators:
            self._generators[key] = Generator(device).manual_seed(int(given is None))
        return self._generators[key]

    def generator_states(self) -> dict[Any, bytes]:
        return {key: x.get_state().numpy().tobytes() for key, x in self._generators.items()}

    def borrow(self, buffer: Tensor) -> None:
        """Let runs write to a buffer of the user's, until `give_back`."""
        self.borrowed.append((buffer, memory_of(buffer).clone(), write_count(buffer)))
        self.buffers.append(buffer)
        self.origins[storage_id(buffer)] = storage_id(buffer)

    def give_back(self) -> None:
        """The real call's backward pass must find the counts of writes as they were."""
        for buffer, values, writes in self.borrowed:
            overwrite(buffer, values)
            set_write_count(buffer, writes)

    def rewind(self) -> None:
        """Go back to the state at the start."""
        self._generators.clear()
        for buffer, initial in zip(self._copies.values(), self._initial, strict=True):
            overwrite(buffer, initial)
        self.give_back()

    def _twin(self, module: Any) -> Any:
        if module is None or id(module) in self._twins:
            return self._twins.get(id(module))
        self._twins[id(module)] = module  # A module may hold its parent.
        children, _, buffers, _ = module_parts(module)
        old = [*children, *buffers]
        if not isinstance(module, torch.jit.ScriptModule):
            new = list(map(self._twin, children)), list(map(self._copy, buffers))
            if any(x is not y for x, y in zip([*new[0], *new[1]], old, strict=True)):
                self._twins[id(module)] = module_with_parts(module, *new)
        return self._twins[id(module)]

    def _copy(self, buffer: Any) -> Any:
        if not is_whole(buffer):
            return buffer
        if self._wanted is not None and storage_id(buffer) not in self._wanted:
            return buffer
        if id(buffer) not in self._copies:
            with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                self._copies[id(buffer)] = buffer.clone()
            self.origins[storage_id(self._copies[id(buffer)])] = storage_id(buffer)
        return self._copies[id(buffer)]


def is_whole(buffer: Any) -> bool:
    """Whether a buffer is an ordinary tensor that has its memory to itself."""
    is_usual = type(buffer) is Tensor and buffer.layout is torch.strided
    if not is_usual or buffer.requires_grad or not is_dense_in(buffer, memory_order(buffer)):
        return False
    return buffer.nbytes == buffer.untyped_storage().nbytes()


def modules_among(call: Invocation) -> list[nn.Module]:
    return [x for x in (*call.args, *call.kwargs.values()) if issubclass(type(x), nn.Module)]


def buffers_among(call: Invocation) -> list[Tensor]:
    """Those of the modules among the arguments."""
    modules = [module for root in modules_among(call) for module in modules_in(root)]
    return [x for module in modules for x in module_parts(module)[2] if x is not None]
