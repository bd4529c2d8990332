"""One run of a function, watched: may it be run again, and on other layouts?"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autolayout.functions.effects.safe_operators import is_safe
from autolayout.functions.effects.snapshot import Snapshot, restore_rng, rng_states
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.runtime.copies import fingerprint, memory_of, overwrite
from autolayout.hardware.devices import Backend, backend_for, with_index
from autolayout.interrupts import finishing
from autolayout.operators.cover import Cover
from autolayout.spec.arguments import extras_of, is_plain_value
from autolayout.spec.containers import leaves, tensors_in
from autolayout.spec.reach import reach_of
from autolayout.torch_private import (
    global_module_hooks,
    in_backward,
    operator_name,
    storage_id,
    watching_operators,
    written_arguments,
)

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "symm_mem")
_READS_STRIDES = ("as_strided", "as_strided_copy", "as_strided_scatter")
_READS_VALUES = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_READS_VALUES_UNSEEN = frozenset({"tolist", "numpy"})
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "mv", "addmv", "dot")
_MAX_TERMS = 1 << 20


class _Stopped(BaseException):
    """Ends a rehearsal before an effect. The function's own `except Exception` lets it by."""


@dataclass
class Findings:
    """What the probe saw."""

    effect: str | None = None  # Why the function must not run again.
    may_be_set_up: bool = False  # That effect is on outside state, and may happen only once.
    layout_matters: str | None = None  # Why its values depend on the layout of its arguments.
    # The layouts that each random operator saw: a number goes to an element by its place in memory.
    draws: list[tuple[str, list[Any]]] = field(default_factory=list)
    branches: bool = False  # Python code read a tensor's values.
    operators: set[str] = field(default_factory=set)  # Those that compute, so no views.
    operator_calls: int = 0  # Of all operators, so about the size of a captured graph.
    unsafe: str | None = None  # Something in it that may raise for some values.
    has_long_operators: bool = False  # Some have plans of their own.
    terms: int = 1  # About how many roundings a result has been through.
    dtypes: set[torch.dtype] = field(default_factory=set)


class Probe:
    """Watches runs of a call, and can put back the buffers and generators that they moved.

    A rehearsal is stopped before its first effect on a tensor or on another process, so that
    `undo` leaves no trace of it. Otherwise the run is the real call, and goes to its end.
    """

    def __init__(
        self, function: Function, call: Invocation, backend: Backend, rehearsal: bool = False
    ) -> None:
        self.findings = Findings()
        self.stopped = False
        self.cover: Cover | None = None  # Under which operators are tuned as they run.
        self.call = call
        self._rehearsal = rehearsal
        given = [leaf for leaf in leaves((call.args, call.kwargs)) if not isinstance(leaf, Tensor)]
        reach = reach_of(function, *given, *global_module_hooks())
        self._names = reach.user_names
        self.snapshot = Snapshot(reach.bindings, call)
        self.snapshot.watch_global_generators(reach.names)
        self._arguments = {storage_id(tensor) for tensor in call.tensors}
        self._fresh: set[int] = set()
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}
        self._rng = rng_states(backend)
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._expects_backward = False

    def obstacle(self) -> str | None:
        """Why the function must not run twice, where that is known without running it."""
        if self.snapshot.iterator is not None:
            return f"it can advance an iterator or write to a file ({self.snapshot.iterator})"
        return "it holds a distributed module" if self.snapshot.distributed else None

    def run(self, function: Function, with_backward: bool = False) -> Any:
        """Call `function`. A rehearsal that was stopped returns None."""
        self._expects_backward = with_backward
        sums = [fingerprint(tensor) for tensor in self.call.tensors]
        result = None
        try:
            with contextlib.suppress(_Stopped), watching_operators(self._on_operator):
                result = self.call.apply(function)
        finally:
            self.findings.effect = self.findings.effect or self._lasting_effect(sums)
        if unseen := _READS_VALUES_UNSEEN & self._names:
            self.findings.branches = True
            self.findings.unsafe = self.findings.unsafe or min(unseen)
        if "grad" in self._names and any(tensor.requires_grad for tensor in self.call.tensors):
            self.findings.layout_matters = "it may read an argument's .grad, which a copy lacks"
        self.findings.terms = min(self.findings.terms, _MAX_TERMS)
        if not with_backward:
            self.findings.effect = self.findings.effect or self._unrepeatable(result)
        return result

    def rehearse(self, function: Function, with_backward: bool = False) -> Any:
        """`run`, and leave no trace of it."""
        return finishing(lambda: self.run(function, with_backward), self.undo)

    @property
    def buffers(self) -> list[Tensor]:
        """The buffers that were written to."""
        return [buffer for buffer, _ in self._saved.values()]

    @property
    def backends(self) -> list[Backend]:
        """The host, and each device that the function has used."""
        return list(self._rng)

    def generator_states(self) -> list[Tensor]:
        """The present state of each generator that the function may draw from."""
        if not self.findings.draws:
            return []
        own = [generator.get_state() for generator, _ in self._generators]
        return [*(backend.rng_state() for backend in self._rng), *own]

    def rewind(self) -> None:
        """Put back the buffers and the generators."""
        for buffer, saved in self._saved.values():
            overwrite(buffer, saved)
        if self.findings.draws:
            restore_rng(self._rng)
            for generator, state in reversed(self._generators):  # The earliest state stays.
                generator.set_state(state)

    def undo(self) -> None:
        """Rewind, and put back the Python state too."""
        self.rewind()
        self.snapshot.restore_python()

    def _lasting_effect(self, sums: list[int | None]) -> str | None:
        if sums != [fingerprint(tensor) for tensor in self.call.tensors]:
            return "it writes to an argument"
        changed = self.snapshot.change()
        self.findings.may_be_set_up = changed is not None
        return changed and f"it changes Python state ({changed})"

    def _unrepeatable(self, result: Any) -> str | None:
        for leaf in leaves(result):
            if not isinstance(leaf, Tensor):
                if not is_plain_value(leaf):
                    return f"it returns a {type(leaf).__name__}, which cannot be checked"
            elif type(leaf) not in (Tensor, torch.nn.Parameter) or not is_strided(leaf):
                return "it returns a sparse, nested, quantized or subclassed tensor"
            elif extras := extras_of(leaf):
                return f"it returns a tensor with {extras}, which cannot be checked"
            elif storage_id(leaf) in self._arguments:
                return "it returns a view of an argument"
            elif storage_id(leaf) not in self._fresh and storage_id(leaf) in self.snapshot.storages:
                return "it returns a view of outside state"
        return None

    def _effect(self, reason: str) -> None:
        self.findings.effect = self.findings.effect or reason
        if self._rehearsal:
            self.stopped = True
            raise _Stopped

    def _on_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        namespace, name = operator_name(operator)
        self.findings.operator_calls += 1
        if namespace in _COLLECTIVES:
            self._effect("it uses a collective")
        if in_backward() and not self._expects_backward:
            self._effect("it runs a backward pass")
        for index, keyword in _writes(operator, name, args):
            for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(keyword)):
                self._on_write(tensor)
        if name in _READS_STRIDES or (name == "as_strided_" and name in self._names):
            self.findings.layout_matters = "it calls as_strided, so its values depend on the layout"
        self.findings.branches |= name in _READS_VALUES
        inputs = tensors_in((args, kwargs))
        self._on_devices({kwargs.get("device"), *(tensor.device for tensor in inputs)})
        with self._noticing_draws(operator, (*args, *kwargs.values())) as drew:
            run = functools.partial(operator, *args, **kwargs)
            result = run() if self.cover is None else self.cover.run(run)
        outputs = tensors_in(result)
        if drew:
            self.findings.draws.append((name, [_live_layout(t) for t in inputs + outputs]))
        self._on_result(operator, name, inputs, outputs)
        if self.findings.unsafe is None and not (
            namespace == "profiler"
            or (namespace == "aten" and is_safe(operator, name, args, outputs))
        ):
            self.findings.unsafe = "item" if name == "_local_scalar_dense" else name
        return result

    def _on_devices(self, devices: set[torch.device | None]) -> None:
        """A function may compute on a device that none of its arguments is on."""
        for device in devices:
            if device is not None and device.type not in ("cpu", "meta"):
                backend = backend_for(with_index(device))
                if backend not in self._rng:
                    self._rng[backend] = backend.rng_state()

    def _on_write(self, tensor: Tensor) -> None:
        storage = storage_id(tensor)
        if storage in self._fresh:
            return
        buffer = self.snapshot.buffers.get(storage)
        if storage in self._arguments:
            self._effect("it writes to an argument")
        elif buffer is None or type(buffer) is not Tensor or not is_strided(buffer):
            self.findings.may_be_set_up |= self.findings.effect is None
            self._effect("it writes to a tensor outside itself")
        elif storage not in self._saved:
            if memory_of(buffer).nbytes < buffer.untyped_storage().nbytes():
                self._effect("it writes to a buffer that is part of a larger tensor")
            self._saved[storage] = buffer, memory_of(buffer).clone()

    @contextlib.contextmanager
    def _noticing_draws(self, operator: Any, values: tuple[Any, ...]) -> Iterator[list[bool]]:
        """Yield a list that, after the block, is empty unless the operator drew."""
        drew: list[bool] = []
        # The tag also marks attention without dropout, so only the states can tell.
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            yield drew
            return
        own = [value for value in values if isinstance(value, torch.Generator)]
        self._generators += [(generator, generator.get_state()) for generator in own]
        before = [backend.rng_state() for backend in self._rng]
        yield drew
        after = [backend.rng_state() for backend in self._rng]
        if own or not all(map(torch.equal, before, after)):
            drew.append(True)

    def _on_result(
        self, operator: Any, name: str, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        given = {storage_id(tensor) for tensor in inputs}
        for tensor in outputs:
            # `torch.tensor` passes its new tensor through; so does `from_numpy`, with old memory.
            lifted = name == "lift_fresh" and tensor.untyped_storage().resizable()
            if lifted or storage_id(tensor) not in given:
                self._fresh.add(storage_id(tensor))
        if not operator.is_view and inputs and outputs and all(map(is_strided, inputs + outputs)):
            self.findings.operators.add(name)
            self.findings.terms += reduction_length(name, inputs, outputs[0])
            self.findings.dtypes.update(t.dtype for t in outputs if t.is_floating_point())


def _writes(operator: Any, name: str, args: tuple[Any, ...]) -> tuple[tuple[int, str], ...]:
    """The arguments that this use of an operator writes to. Norms write only while training."""
    is_norm = name in ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "instance_norm")
    return () if is_norm and args[5] is False else written_arguments(operator)


def _live_layout(tensor: Tensor) -> Any:
    if not is_strided(tensor):
        return None
    return [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1]


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def reduction_length(name: str, inputs: list[Tensor], output: Tensor) -> int:
    """About how many terms an operator adds up for each element of an output."""
    if name in _PRODUCTS:
        left = inputs[1] if name.startswith(("add", "badd")) else inputs[0]
        return left.shape[-1]
    if name.startswith("conv") and len(inputs) > 1:
        return inputs[1].shape[1:].numel()
    if "norm" in name or "softmax" in name or "attention" in name or name.startswith("cum"):
        return max(inputs[0].shape, default=1)
    return max(1, max(tensor.numel() for tensor in inputs) // max(output.numel(), 1))
